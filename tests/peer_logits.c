// llama.cpp's logits after every token of a text, or the hidden states of a model that has no logits.
// Usage: peer_logits MODEL default|exact|q8_0|q4_0 OUTPUT.f32 [MMPROJ IMAGE PROMPT] < TOKENS.i32
// "exact" keeps the cache in F32 and turns flash attention off; q8_0 and q4_0 are types of cache.
// A prompt, with <__media__> standing for the image, goes before the tokens. PEER_LORA may name an adapter.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"
#include "mtmd-helper.h"

enum { MAX_TOKENS = 16384 };

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

// Returns the position that follows the prompt, or -1.
static llama_pos read_prompt(struct llama_context *context, char **names, enum llama_flash_attn_type flash) {
    struct mtmd_context_params settings = mtmd_context_params_default();
    settings.n_threads = 1;
    settings.warmup = false;
    settings.flash_attn_type = flash;
    mtmd_context *projector = mtmd_init_from_file(names[0], llama_get_model(context), settings);
    if (!projector) return -1;
    const mtmd_bitmap *image =
        mtmd_helper_bitmap_init_from_file(projector, names[1], false, mtmd_helper_init_opt_default()).bitmap;
    mtmd_input_text prompt = {names[2], strlen(names[2]), false, true};
    mtmd_input_chunks *chunks = mtmd_input_chunks_init();
    llama_pos next = 0;
    if (!image || mtmd_tokenize(projector, chunks, &prompt, &image, 1) != 0) return -1;
    return mtmd_helper_eval_chunks(projector, context, chunks, 0, 0, 512, false, &next) == 0 ? next : -1;
}

int main(int argc, char **argv) {
    if (argc != 4 && argc != 7) return 2;
    mtmd_helper_log_set(log_errors, NULL);
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    char architecture[32] = "";
    llama_model_meta_val_str(model, "general.architecture", architecture, sizeof architecture);

    struct llama_batch batch = llama_batch_init(MAX_TOKENS, 0, 1);
    batch.n_tokens = fread(batch.token, sizeof(llama_token), MAX_TOKENS, stdin);

    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = batch.n_tokens + 512;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.embeddings = strstr(architecture, "bert") || strstr(architecture, "embedding");
    if (settings.embeddings) settings.pooling_type = LLAMA_POOLING_TYPE_NONE;
    if (strcmp(argv[2], "exact") == 0) {
        settings.type_k = settings.type_v = GGML_TYPE_F32;
        settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    if (strcmp(argv[2], "q8_0") == 0) settings.type_k = settings.type_v = GGML_TYPE_Q8_0;
    if (strcmp(argv[2], "q4_0") == 0) settings.type_k = settings.type_v = GGML_TYPE_Q4_0;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context) return 1;
    if (getenv("PEER_LORA")) {
        struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, getenv("PEER_LORA"));
        float scale = 1;
        if (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale) != 0) return 1;
    }

    llama_pos start = argc == 7 ? read_prompt(context, argv + 4, settings.flash_attn_type) : 0;
    for (int index = 0; index < batch.n_tokens; index++) {
        batch.pos[index] = start + index;
        batch.n_seq_id[index] = 1;
        batch.seq_id[index][0] = 0;
        batch.logits[index] = true;
    }
    FILE *output = fopen(argv[3], "wb");
    if (start < 0 || !output || llama_decode(context, batch) != 0) return 1;

    int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    size_t count = (size_t)batch.n_tokens * (settings.embeddings ? llama_model_n_embd(model) : n_vocab);
    float *result = settings.embeddings ? llama_get_embeddings(context) : llama_get_logits(context);
    return fwrite(result, sizeof(float), count, output) != count || fclose(output) != 0;
}
