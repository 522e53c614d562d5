//! The network: the libtorch bridge, the decoder and its kernels, model files, and the tokenizer.

mod architecture;
mod bridge;
mod decoder;
mod export;
mod ops;
mod packing;
pub mod runtime;
mod source;
mod tokenizer;
mod weights;

pub use architecture::Architecture;
pub use bridge::{AdamStep, Collective, Rendezvous, adamw, copy_in, copy_out};
pub use decoder::{CHUNK_LOGITS, Decoder, Draw, Drawn, KvCache, Lane, Replay, Tape};
pub use export::export;
pub use packing::{Continuations, Packed};
pub use runtime::Compute;
pub use source::{ModelFiles, Source};
pub use tokenizer::{Prompt, Tokenizer};
pub use weights::Weights;
