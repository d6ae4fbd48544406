// The part of libllama that the engine uses. It knows nothing of the gate.

#pragma once

#include <functional>
#include <llama-cpp.h>
#include <string>
#include <vector>

using Tokens = std::vector<llama_token>;

struct ModelOptions {
    std::string path;
    int slots = 4;           // sequences at once
    int context = 4096;      // tokens in each
    int prefill_chunk = 512; // prompt tokens between two decoding steps
    int threads = 2;
};

class Model {
  public:
    // One token for a sequence to read.
    struct Row {
        llama_seq_id slot;
        llama_token token;
        bool predict; // whether the token that follows is wanted
    };

    explicit Model(const ModelOptions &options);

    const ModelOptions &options() const { return options_; }
    std::string name() const;
    Tokens tokenize(const std::string &text) const;
    std::string piece(llama_token token) const;
    bool ends_text(llama_token token) const { return llama_vocab_is_eog(vocab_, token); }

    // Appends the rows to their sequences, in one batch. `go_on` is asked after each operation of
    // the graph; once it says no, this returns false and leaves every sequence as it was.
    bool read(const std::vector<Row> &rows, std::function<bool()> go_on);
    // The likeliest token after a row of the last batch.
    llama_token predict(size_t row);

    int kv_cells(llama_seq_id slot) const { return llama_memory_seq_pos_max(memory_, slot) + 1; }
    void forget(llama_seq_id slot) { llama_memory_seq_rm(memory_, slot, -1, -1); }

  private:
    ModelOptions options_;
    llama_model_ptr model_;
    llama_context_ptr context_;
    llama_sampler_ptr greedy_{llama_sampler_init_greedy()};
    const llama_vocab *vocab_;
    llama_memory_t memory_;
};
