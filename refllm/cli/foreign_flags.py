"""llama.cpp's flags that we lack. Those that cannot change a result are noted; any other is refused by name.

A command's own flags come before this table. docs/cli.md repeats it.
"""

import re
from typing import Literal, NamedTuple


class Foreign(NamedTuple):
    value: Literal["none", "switch", "required"] = "none"  # a switch may be followed by on, off or auto
    refusal: str = ""


_NO_EFFECT = {
    Foreign("none"): """
        --jinja --mlock --mmap --no-mmap --direct-io -dio --no-direct-io -ndio --warmup --no-warmup --repack
        -nr --no-repack --no-host -kvo --kv-offload -nkvo --no-kv-offload --op-offload --no-op-offload
        -kvu --kv-unified -no-kvu --no-kv-unified -cb --cont-batching -nocb
        --no-cont-batching -bs --backend-sampling --no-mmproj --no-mmproj-auto --mmproj-offload
        --no-mmproj-offload --cache-idle-slots --no-cache-idle-slots --perf --no-perf --log-prefix
        --no-log-prefix --log-timestamps --no-log-timestamps -cmoed --cpu-moe-draft --spec-draft-cpu-moe
        --no-spec-draft-backend-sampling""",
    Foreign("switch"): "-fa --flash-attn -fit --fit --log-colors",
    Foreign("required"): """
        -tb --threads-batch -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll -Cb --cpu-mask-batch -Crb
        --cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch --threads-http --numa -lm --load-mode
        -lzm --lazy-mode -ot --override-tensor -ncffn --n-cpu-ffn -sm --split-mode -mg
        --main-gpu -fitt --fit-target -fitc --fit-ctx --moe-cache-mib --moe-cache-cpu-share -mmdev
        --mmproj-device --mtmd-batch-max-tokens -dt --defrag-thold -np --parallel -cram --cache-ram -ctxcp
        --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step -sps --slot-prompt-similarity
        --sleep-idle-seconds -ptc --print-token-count

        -td --threads-draft --spec-draft-threads -ngld --gpu-layers-draft --n-gpu-layers-draft
        --spec-draft-ngl -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft
        --spec-draft-type-v -cd --ctx-size-draft -devd --device-draft --spec-draft-device --draft-p-split
        --spec-draft-p-split --spec-draft-n-ubatch --spec-draft-sampling --spec-draft-ncmoe -tbd -otd -ncmoed
        -Cd -Crd -Cbd --spec-ngram-simple-min-hits --spec-ngram-mod-n-min --spec-ngram-map-k-min-hits
        --spec-ngram-map-k4v-min-hits --n-cpu-moe-draft --spec-draft-n-cpu-moe""",
}

# After a slash is the end of the flag's LLAMA_ARG_ variable.
_REFUSED = {
    "self-extend is not implemented; use --rope-scaling": """
        -gan --grp-attn-n/GRP_ATTN_N -gaw --grp-attn-w/GRP_ATTN_W""",
    "YaRN's finer settings come from the model file": """
        --yarn-ext-factor/YARN_EXT_FACTOR --yarn-attn-factor/YARN_ATTN_FACTOR
        --yarn-beta-slow/YARN_BETA_SLOW --yarn-beta-fast/YARN_BETA_FAST""",
    "a model comes from a file (-m) or from Hugging Face (-hf)": """
        -mu --model-url/MODEL_URL -dr --docker-repo/DOCKER_REPO""",
    "set HF_TOKEN, which keeps the token out of the list of processes": "-hft --hf-token",
    "templates are always Jinja; --chat-template names a built-in one": "--no-jinja",
    "use --ray to run on several machines": "--rpc/RPC",
    "name a projector's file with --mmproj": "-mmu --mmproj-url/MMPROJ_URL",
    "set the template's own variable with --chat-template-kwargs": """
        --reasoning-preserve --no-reasoning-preserve""",
    "audio and video input are not implemented": "--audio --video",
}

FOREIGN = {name: foreign for foreign, names in _NO_EFFECT.items() for name in names.split()}
REFUSED_VARIABLES: dict[str, str] = {}
for _reason, _entries in _REFUSED.items():
    for _name, _, _variable in (entry.partition("/") for entry in _entries.split()):
        FOREIGN[_name] = Foreign(refusal=_reason)
        if _variable:
            REFUSED_VARIABLES[f"LLAMA_ARG_{_variable}"] = _name


def find_foreign(name: str) -> Foreign | None:
    """What has no effect for the model has none for its draft, as `--spec-draft-NAME` or `--NAME-draft`."""
    plain = FOREIGN.get(re.sub(r"^--spec-draft-(.+)|^--(.+)-draft$", r"--\1\2", name))
    return FOREIGN.get(name, None if plain and plain.refusal else plain)
