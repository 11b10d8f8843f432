//! Turns texts into vectors whose cosine says how alike they are in meaning.
//!
//! It runs a BERT model with mean pooling, such as all-MiniLM-L6-v2, from a folder in the layout of
//! sentence-transformers. This is a crate of its own so that it is always compiled for speed, while
//! the rest of the program is compiled for size.

mod encoder;
mod files;
mod tokenizer;
pub mod vector;
mod weights;

use std::io;
use std::num::NonZero;
use std::path::Path;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use self::encoder::Encoder;
pub use self::files::FILES;
use self::tokenizer::Tokenizer;
use self::weights::Weights;

/// The most threads that one model uses, so that it leaves a large machine to other work.
const MAX_THREADS: usize = 4;
/// The number of texts that pass through the model together, and so share one reading of its weights.
const TEXTS_PER_BATCH: usize = 8;

/// A model that is ready for use.
pub struct SentenceModel {
    tokenizer: Tokenizer,
    encoder: Encoder,
    threads: ThreadPool,
}

impl SentenceModel {
    /// Loads the model from the [`FILES`] in `dir`. An error names the file that it is about.
    pub fn load(dir: &Path) -> io::Result<Self> {
        let config = files::read_config(dir)?;
        let max_tokens = files::read_max_tokens(dir)?.min(config.max_position_embeddings);
        files::ensure_mean_pooling(dir)?;
        let core_count = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = ThreadPoolBuilder::new().num_threads(core_count.min(MAX_THREADS)).build();
        let threads = threads.map_err(io::Error::other)?;
        let (tokenizer, encoder) = threads.join(
            || {
                files::in_file(
                    files::TOKENIZER,
                    Tokenizer::load(&dir.join(files::TOKENIZER), max_tokens),
                )
            },
            || {
                let weights = Weights::open(&dir.join(files::WEIGHTS));
                files::in_file(
                    files::WEIGHTS,
                    weights.and_then(|weights| Encoder::load(weights, &config)),
                )
            },
        );
        Ok(Self { tokenizer: tokenizer?, encoder: encoder?, threads })
    }

    /// Returns a vector of length 1 for each text. Only the start of a long text counts.
    pub fn embed(&self, texts: &[String]) -> io::Result<Vec<Vec<f32>>> {
        let embed_batch = |batch: &[String]| {
            let token_lists: Vec<_> =
                batch.iter().map(|text| self.tokenizer.encode(text)).collect();
            self.encoder.embed(&token_lists)
        };
        let batches: io::Result<Vec<_>> =
            self.threads.install(|| texts.par_chunks(TEXTS_PER_BATCH).map(embed_batch).collect());
        Ok(batches?.concat())
    }
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}
