"""Real embedders and a real reranker, in F16, against transformers."""

import numpy as np
import pytest

from refllm import Llama
from refllm.convert import resolve_model
from tests.logits import PROSE

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEN_SCRIPTS = [
    "The café's Wi-Fi costs $3.50 — naïve, isn't it?\n\tＦｕｌｌ width, ① and  two spaces. ",
    "Съешь же ещё этих мягких французских булок.",
    "Η γρήγορη καφέ αλεπού πηδάει πάνω από τον σκύλο.",
    "القطة تجلس على السجادة في البيت الكبير.",
    "החתול יושב על השטיח בבית הגדול.",
    "बिल्ली बड़े घर में चटाई पर बैठी है।",
    "แมวนั่งอยู่บนเสื่อในบ้านหลังใหญ่",
    "猫坐在大房子里的垫子上。",
    "ねこは おおきな いえの カーペットに すわっています。",
    "고양이가 큰 집의 매트 위에 앉아 있다. 🦙",
]
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin has about 3.7 million inhabitants, more than any other city in Germany.",
    "Berlin is known for its museums and its night life.",
    "Llamas live in the Andes.",
]


def load(repo):
    path = resolve_model(repo=f"{repo}:F16")
    return Llama(path, embedding=True, pooling_type=-1 if repo == RERANKER else 1, n_threads=1, verbose=False)


@pytest.mark.real
def test_the_reranker_gives_the_scores_that_transformers_gave():
    with load(RERANKER) as llm:
        np.testing.assert_allclose(llm.rank(QUERY, DOCUMENTS), [8.693, -3.839, -11.061], atol=0.02)


@pytest.mark.peer
def test_the_reranker_agrees_with_transformers():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER).requires_grad_(False)
    documents = [*DOCUMENTS, *TEN_SCRIPTS, PROSE.read_text(encoding="utf-8")]
    pairs = [tokenizer(QUERY, text, truncation="only_second", return_tensors="pt") for text in documents]
    theirs = [model(**pair).logits.item() for pair in pairs]
    with load(RERANKER) as llm:
        ours = llm.rank(QUERY, documents, truncate=True)
    print(f"largest difference: {np.abs(np.subtract(ours, theirs)).max():.4f}", theirs[:3])
    np.testing.assert_allclose(ours, theirs, atol=0.02)


@pytest.mark.peer
@pytest.mark.parametrize(
    "repo",
    [
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_an_embedder_agrees_with_transformers_in_ten_scripts(repo):
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repo)
    model = AutoModel.from_pretrained(repo).requires_grad_(False)
    cosines = []
    with load(repo) as llm:
        prose = PROSE.read_text(encoding="utf-8")
        assert llm.tokenize(prose.encode()) == tokenizer(prose).input_ids
        for text, ours in zip(TEN_SCRIPTS, llm.embed(TEN_SCRIPTS, normalize=True), strict=True):
            assert llm.tokenize(text.encode()) == tokenizer(text).input_ids, text
            theirs = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).numpy()
            cosines.append(np.dot(ours, theirs) / np.linalg.norm(theirs))
    print(f"{repo}: lowest cosine {min(cosines):.7f}")
    assert min(cosines) > 0.9999
