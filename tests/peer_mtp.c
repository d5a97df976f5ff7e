// llama.cpp's logits for each token of a greedy draft by a file's MTP block, driven as its `draft-mtp` does.
// Usage: peer_mtp MODEL DRAFT_LENGTH OUTPUT.f32 < TOKENS.i32
// The last token starts the draft; the model reads the others.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

enum { MAX_TOKENS = 256 };

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static struct llama_context *open_exact(struct llama_model *model, struct llama_context *target) {
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = MAX_TOKENS;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (target) settings.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    settings.ctx_other = target;
    struct llama_context *context = model ? llama_init_from_model(model, settings) : NULL;
    if (!context) exit(1);
    llama_set_embeddings_nextn(context, true, target != NULL);
    return context;
}

// Decode one token, after this hidden state if there is one, and copy out the hidden state that follows.
static void step(struct llama_context *context, llama_token token, llama_pos position, float *before, float *after) {
    size_t width = llama_model_n_embd(llama_get_model(context));
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    llama_pos axes[4] = {position, position, position, 0};
    int index = llama_batch_ext_add_token(batch, 0, token);
    if (index < 0 || !llama_batch_ext_set_pos(batch, index, axes)) exit(1);
    if (before && !llama_batch_ext_set_embd_state(batch, index, (struct llama_embd){before, 1, width})) exit(1);
    llama_batch_ext_set_output_logits(batch, index, true);
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) exit(1);
    memcpy(after, llama_get_embeddings_nextn_ith(context, 0), width * sizeof *after);
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    llama_token tokens[MAX_TOKENS];
    int n = fread(tokens, sizeof *tokens, MAX_TOKENS, stdin) - 1;
    struct llama_model_params loading = llama_model_default_params();
    loading.load_mtp = true;
    struct llama_model *model = llama_model_load_from_file(argv[1], loading);
    struct llama_context *target = open_exact(model, NULL), *drafter = open_exact(model, target);
    int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    float *hidden = calloc(llama_model_n_embd(model), sizeof *hidden);

    for (int i = 0; i < n; i++) {
        step(drafter, tokens[i], i, hidden, hidden);
        step(target, tokens[i], i, NULL, hidden);
    }
    FILE *output = fopen(argv[3], "wb");
    llama_token token = tokens[n];
    for (int i = 0; i < atoi(argv[2]); i++) {
        step(drafter, token, n + i, hidden, hidden);
        float *logits = llama_get_logits_ith(drafter, 0);
        fwrite(logits, sizeof *logits, n_vocab, output);
        for (int other = 0; other < n_vocab; other++)
            if (logits[other] > logits[token]) token = other;
    }
    return fclose(output) != 0;
}
