// llama.cpp's logits for one block of a DSpark drafter, and then its confidence in each row.
// Usage: peer_dspark TARGET DRAFTER BLOCK_SIZE OUTPUT.f32 < TOKENS.i32
// The last token starts the block; the target reads the others.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

enum { MAX_TOKENS = 256 };

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static struct llama_context *open_exact(const char *path, struct llama_context *other) {
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = 2 * MAX_TOKENS;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.ctx_other = other;
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    struct llama_context *context = model ? llama_init_from_model(model, settings) : NULL;
    if (!context) exit(1);
    return context;
}

static void place(struct llama_batch_ext *batch, int index, llama_pos position, bool output) {
    llama_pos axes[4] = {position, position, position, 0};
    if (index < 0 || !llama_batch_ext_set_pos(batch, index, axes)) exit(1);
    llama_batch_ext_set_output_logits(batch, index, output);
}

static void decode(struct llama_context *context, struct llama_batch_ext *batch) {
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) exit(1);
    llama_batch_ext_clear(batch);
}

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    llama_token tokens[MAX_TOKENS];
    int n = fread(tokens, sizeof *tokens, MAX_TOKENS, stdin) - 1, block = atoi(argv[3]);
    struct llama_context *target = open_exact(argv[1], NULL), *drafter = open_exact(argv[2], target);
    const struct llama_model *model = llama_get_model(drafter);
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    const int32_t *layers = llama_model_target_layer_ids(model);
    size_t n_layers = llama_model_target_layer_ids_n(model), width = llama_model_n_embd(model);

    for (int k = 0; k < n_layers; k++) llama_set_embeddings_layer_inp(target, layers[k], true);
    struct llama_batch_ext *batch = llama_batch_ext_init(target);
    for (int i = 0; i < n; i++) place(batch, llama_batch_ext_add_token(batch, 0, tokens[i]), i, true);
    decode(target, batch);

    llama_set_embeddings_nextn(drafter, true, true);
    llama_set_causal_attn(drafter, false);
    batch = llama_batch_ext_init(drafter);
    for (int i = 0; i < n; i++) {
        float *row = malloc(n_layers * width * sizeof *row);
        for (int k = 0; k < n_layers; k++) {
            float *stream = llama_get_embeddings_layer_inp(target, layers[k]);
            memcpy(row + k * width, stream + i * width, width * sizeof *row);
        }
        place(batch, llama_batch_ext_add_embd(batch, 0, (struct llama_embd){row, 1, n_layers * width}), i, false);
    }
    decode(drafter, batch);
    for (int i = 0; i < block; i++) {
        place(batch, llama_batch_ext_add_token(batch, 0, i ? llama_vocab_mask(vocab) : tokens[n]), n + i, true);
    }
    decode(drafter, batch);

    FILE *output = fopen(argv[4], "wb");
    for (int i = 0; i < block; i++) {
        fwrite(llama_get_logits_ith(drafter, i), sizeof(float), llama_vocab_n_tokens(vocab), output);
        fwrite(llama_get_embeddings_nextn(drafter) + i * width, sizeof(float), 1, output);
    }
    return fclose(output) != 0;
}
