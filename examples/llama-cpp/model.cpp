#include "model.hpp"

#include <algorithm>
#include <cstdio>
#include <stdexcept>

namespace {

constexpr int32_t decode_aborted = 2;

void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

bool should_abort(void *go_on) { return !(*static_cast<std::function<bool()> *>(go_on))(); }

} // namespace

Model::Model(const ModelOptions &options) : options_(options) {
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    llama_model_params on_cpu = llama_model_default_params();
    on_cpu.n_gpu_layers = 0; // Only the CPU's backend honours abort_callback.
    model_.reset(llama_model_load_from_file(options.path.c_str(), on_cpu));
    if (!model_) throw std::runtime_error("cannot load " + options.path);

    llama_context_params params = llama_context_default_params();
    params.n_seq_max = options.slots;
    params.n_ctx = options.slots * options.context;
    params.n_batch = std::max(options.slots, options.prefill_chunk);
    params.n_threads = params.n_threads_batch = options.threads;
    context_.reset(llama_init_from_model(model_.get(), params));
    if (!context_) throw std::runtime_error("cannot make a context of that size");
    vocab_ = llama_model_get_vocab(model_.get());
    memory_ = llama_get_memory(context_.get());
}

std::string Model::name() const {
    char name[257];
    const int length = llama_model_meta_val_str(model_.get(), "general.name", name, sizeof name);
    if (length < 0 || length >= int(sizeof name))
        throw std::runtime_error("the model needs a general.name of at most 256 bytes");
    return name;
}

Tokens Model::tokenize(const std::string &text) const {
    // No token is shorter than a byte, and the tokenizer adds a few of its own.
    Tokens tokens(text.size() + 4);
    const int count = llama_tokenize(vocab_, text.data(), text.size(), tokens.data(), tokens.size(),
                                     /*add_special=*/true, /*parse_special=*/false);
    tokens.resize(std::max(count, 0));
    return tokens;
}

std::string Model::piece(llama_token token) const {
    std::string text(-llama_token_to_piece(vocab_, token, nullptr, 0, 0, false), '\0');
    llama_token_to_piece(vocab_, token, text.data(), text.size(), 0, false);
    return text;
}

bool Model::read(const std::vector<Row> &rows, std::function<bool()> go_on) {
    std::vector<llama_pos> lengths;
    for (int slot = 0; slot < options_.slots; slot++) lengths.push_back(kv_cells(slot));

    llama_batch batch = llama_batch_init(rows.size(), 0, 1);
    std::vector<llama_pos> next = lengths;
    for (const Row &row : rows) {
        const int i = batch.n_tokens++;
        batch.token[i] = row.token;
        batch.pos[i] = next[row.slot]++;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = row.slot;
        batch.logits[i] = row.predict;
    }
    llama_set_abort_callback(context_.get(), should_abort, &go_on);
    const int32_t status = llama_decode(context_.get(), batch);
    llama_set_abort_callback(context_.get(), nullptr, nullptr);
    llama_batch_free(batch);

    if (status == decode_aborted) {
        // libllama keeps whichever parts of the batch it had finished.
        for (int slot = 0; slot < options_.slots; slot++)
            llama_memory_seq_rm(memory_, slot, lengths[slot], -1);
    } else if (status != 0) {
        throw std::runtime_error("llama_decode failed with " + std::to_string(status));
    }
    return status == 0;
}

llama_token Model::predict(size_t row) {
    return llama_sampler_sample(greedy_.get(), context_.get(), row);
}
