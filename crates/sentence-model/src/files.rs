//! Reads a model's settings, and refuses a model that this crate would run wrongly.

use std::io;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::invalid;

const CONFIG: &str = "config.json";
const SENTENCE_CONFIG: &str = "sentence_bert_config.json";
const POOLING_CONFIG: &str = "1_Pooling/config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";

/// The paths of the files that make up a model.
pub const FILES: [&str; 5] = [CONFIG, SENTENCE_CONFIG, POOLING_CONFIG, TOKENIZER, WEIGHTS];

/// The number of tokens that are read of a text, if the model does not say.
const DEFAULT_MAX_TOKENS: usize = 256;
/// The most layers that a model may have. BERT's large version has this many.
const MAX_LAYERS: usize = 24;

/// The shape of a BERT model.
#[derive(Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_hidden_layers: usize,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    pub vocab_size: usize,
    pub layer_norm_eps: f32,
}

pub fn read_config(dir: &Path) -> io::Result<Config> {
    let read = || {
        let json: Value = read_json(&dir.join(CONFIG))?;
        let positions = json["position_embedding_type"].as_str().unwrap_or("absolute");
        if json["model_type"] != "bert" || json["hidden_act"] != "gelu" || positions != "absolute" {
            return Err(invalid("it is not a plain BERT model"));
        }
        let config: Config = serde_json::from_value(json)?;
        let is_sound = config.hidden_size > 0
            && config.hidden_size.is_multiple_of(config.num_attention_heads)
            && config.intermediate_size > 0
            && config.type_vocab_size > 0
            && config.max_position_embeddings > 2
            && config.num_hidden_layers <= MAX_LAYERS;
        if is_sound { Ok(config) } else { Err(invalid("its sizes do not fit together")) }
    };
    in_file(CONFIG, read())
}

pub fn read_max_tokens(dir: &Path) -> io::Result<usize> {
    let json: Value = in_file(SENTENCE_CONFIG, read_json(&dir.join(SENTENCE_CONFIG)))?;
    Ok(json["max_seq_length"].as_u64().map_or(DEFAULT_MAX_TOKENS, |count| count.max(3) as usize))
}

pub fn ensure_mean_pooling(dir: &Path) -> io::Result<()> {
    let json: Value = in_file(POOLING_CONFIG, read_json(&dir.join(POOLING_CONFIG)))?;
    if json["pooling_mode_mean_tokens"] == true || json["pooling_mode"] == "mean" {
        return Ok(());
    }
    in_file(POOLING_CONFIG, Err(invalid("the model does not use mean pooling")))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let text = std::fs::read_to_string(path)?;
    Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
}

/// Starts the message of an error with the name of its file.
pub fn in_file<T>(name: &str, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))
}
