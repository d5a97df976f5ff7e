// llama.cpp's logits after every token of a text, or the hidden states of a model that has no logits.
// Usage: peer_logits MODEL default|exact OUTPUT.f32 < TOKENS.i32
// "exact" keeps the cache in F32 and turns flash attention off.
#include <stdio.h>
#include <string.h>

#include "llama.h"

enum { MAX_TOKENS = 8192 };

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    llama_log_set(log_errors, NULL);
    llama_backend_init();

    struct llama_batch batch = llama_batch_init(MAX_TOKENS, 0, 1);
    batch.n_tokens = fread(batch.token, sizeof(llama_token), MAX_TOKENS, stdin);
    for (int index = 0; index < batch.n_tokens; index++) {
        batch.pos[index] = index;
        batch.n_seq_id[index] = 1;
        batch.seq_id[index][0] = 0;
        batch.logits[index] = true;
    }

    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = batch.n_tokens + 512;
    settings.n_threads = settings.n_threads_batch = 1;
    if (strcmp(argv[2], "exact") == 0) {
        settings.type_k = settings.type_v = GGML_TYPE_F32;
        settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    char architecture[32] = "";
    if (model) llama_model_meta_val_str(model, "general.architecture", architecture, sizeof architecture);
    settings.embeddings = strcmp(architecture, "bert") == 0;
    if (settings.embeddings) settings.pooling_type = LLAMA_POOLING_TYPE_NONE;
    struct llama_context *context = model ? llama_init_from_model(model, settings) : NULL;
    FILE *output = fopen(argv[3], "wb");
    if (!context || !output || llama_decode(context, batch) != 0) return 1;

    int width = settings.embeddings ? llama_model_n_embd(model) : llama_vocab_n_tokens(llama_model_get_vocab(model));
    float *result = settings.embeddings ? llama_get_embeddings(context) : llama_get_logits(context);
    size_t count = (size_t)batch.n_tokens * width;
    return fwrite(result, sizeof(float), count, output) != count || fclose(output) != 0;
}
