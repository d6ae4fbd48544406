//! A Llama-architecture chat model on the CPU, through candle. It knows nothing of the gate.

use std::fmt::Display;
use std::fs;
use std::path::Path;

use anyhow::{Error, Result, anyhow, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama, LlamaConfig, LlamaEosToks};
use candle_transformers::utils::apply_repeat_penalty;
use tokenizers::Tokenizer;

use crate::model_files::{ModelFiles, model_advice};

/// Greedy decoding of a small model soon loops without a penalty.
const REPEAT_PENALTY: f32 = 1.15;
const REPEAT_WINDOW_TOKENS: usize = 64;

/// A step cannot be interrupted, so a long prompt is read in steps of this many tokens.
const PREFILL_TOKENS: usize = 32;

/// Bounds the memory of one sequence, whatever the model could hold.
const MAX_CONTEXT_TOKENS: usize = 2048;

/// The weights and tokenizer, which any number of threads may share.
pub struct Model {
    llama: Llama,
    tokenizer: Tokenizer,
    empty_cache: Cache,
    turn_start: Vec<u32>,
    turn_end: Vec<u32>,
    end_tokens: Vec<u32>,
    context_tokens: usize,
}

impl Model {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let config = read_config(&files.config).map_err(unusable(&files.config))?;
        let mut tokenizer =
            Tokenizer::from_file(&files.tokenizer).map_err(unusable(&files.tokenizer))?;
        let turn_start = encode(&tokenizer, "<|im_start|>")?;
        let turn_end = encode(&tokenizer, "<|im_end|>\n")?;
        // From here on, a message that spells out one of those markers is only text.
        tokenizer.set_encode_special_tokens(true);
        let llama = read_weights(&files.weights, &config).map_err(unusable(&files.weights))?;
        let empty_cache = Cache::new(true, DType::F32, &config, &Device::Cpu)?;
        let end_tokens = match config.eos_token_id {
            Some(LlamaEosToks::Single(token)) => vec![token],
            Some(LlamaEosToks::Multiple(tokens)) => tokens,
            None => Vec::new(),
        };
        let context_tokens = config.max_position_embeddings.min(MAX_CONTEXT_TOKENS);
        Ok(Self { llama, tokenizer, empty_cache, turn_start, turn_end, end_tokens, context_tokens })
    }

    /// Begins the reply to a chat of roles and messages, in the ChatML format. Nothing is computed
    /// yet.
    pub fn reply_to(
        &self,
        chat: impl IntoIterator<Item = (&'static str, impl Display)>,
    ) -> Result<Sequence<'_>> {
        let mut tokens = self.turn_start.clone();
        for (role, message) in chat {
            tokens.extend(encode(&self.tokenizer, &format!("{role}\n{message}"))?);
            tokens.extend(self.turn_end.iter().chain(&self.turn_start));
        }
        tokens.extend(encode(&self.tokenizer, "assistant\n")?);
        ensure!(
            tokens.len() < self.context_tokens,
            "the prompt has {} tokens, and the context holds {} with the reply. Shorten the prompt.",
            tokens.len(),
            self.context_tokens
        );
        Ok(Sequence { model: self, cache: self.empty_cache.clone(), tokens, cached: 0 })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }
}

/// One prompt, and as much of its reply as has been computed.
pub struct Sequence<'a> {
    model: &'a Model,
    cache: Cache,
    tokens: Vec<u32>,
    cached: usize,
}

impl Sequence<'_> {
    pub fn token_count(&self) -> usize {
        self.tokens.len()
    }

    /// How many more tokens fit in the model's context.
    pub fn room(&self) -> usize {
        self.model.context_tokens.saturating_sub(self.tokens.len())
    }

    /// Reads part of a long prompt. Returns false once one step of `advance` can read the rest.
    pub fn prefill(&mut self) -> Result<bool> {
        let until = self.cached + PREFILL_TOKENS;
        if until >= self.tokens.len() {
            return Ok(false);
        }
        self.forward(until)?;
        Ok(true)
    }

    /// Computes the likeliest next token, or `None` at the end of the reply.
    pub fn advance(&mut self, ignore_end: bool) -> Result<Option<u32>> {
        let logits = self.forward(self.tokens.len())?;
        let recent = &self.tokens[self.cached.saturating_sub(REPEAT_WINDOW_TOKENS)..];
        let logits = apply_repeat_penalty(&logits, REPEAT_PENALTY, recent)?.to_vec1::<f32>()?;
        let is_end = |token: &u32| self.model.end_tokens.contains(token);
        let token = (0..)
            .zip(logits)
            .filter(|(token, _)| !(ignore_end && is_end(token)))
            .max_by(|(_, a), (_, b)| a.total_cmp(b))
            .map(|(token, _)| token)
            .filter(|token| !is_end(token));
        self.tokens.extend(token);
        Ok(token)
    }

    /// Reads the tokens before `until`, and returns the logits of the next.
    fn forward(&mut self, until: usize) -> Result<Tensor> {
        let input = Tensor::new(&self.tokens[self.cached..until], &Device::Cpu)?.unsqueeze(0)?;
        let logits = self.model.llama.forward(&input, self.cached, &mut self.cache)?.squeeze(0)?;
        self.cached = until;
        Ok(logits)
    }
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer.encode(text, false).map_err(Error::msg)?.get_ids().to_vec())
}

fn read_config(path: &Path) -> Result<Config> {
    let json: serde_json::Value = serde_json::from_slice(&fs::read(path)?)?;
    let architecture = &json["model_type"];
    ensure!(architecture == "llama", "its model_type is {architecture}, not \"llama\"");
    let config = serde_json::from_value::<LlamaConfig>(json)?.into_config(false);
    // candle divides by both.
    ensure!(
        config.num_attention_heads > 0 && config.num_key_value_heads > 0,
        "it has no attention heads"
    );
    Ok(config)
}

fn read_weights(path: &Path, config: &Config) -> Result<Llama> {
    let weights = VarBuilder::from_buffered_safetensors(fs::read(path)?, DType::F32, &Device::Cpu)?;
    Ok(Llama::load(weights, config)?)
}

fn unusable<E: Display>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| anyhow!("cannot load {path:?}: {cause}. {}", model_advice())
}
