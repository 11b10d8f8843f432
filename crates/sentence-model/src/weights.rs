//! Reads tensors from a safetensors file, which is a JSON header followed by the numbers.
//!
//! Half of a small model is its table of tokens, of which a text needs only a few rows. The file is
//! therefore read piece by piece, and not as a whole.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Deserialize;

use crate::invalid;

/// The size of the number with which the file starts, which is the size of the header.
const PREFIX_BYTES: u64 = 8;
const MAX_HEADER_BYTES: u64 = 1 << 20;
const FLOAT_BYTES: usize = size_of::<f32>();

pub struct Weights {
    file: File,
    tensors: HashMap<String, TensorInfo>,
    data_start: u64,
    file_bytes: u64,
}

/// An entry of the header. The entry `__metadata__` has none of these fields.
#[derive(Default, Deserialize)]
#[serde(default)]
struct TensorInfo {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// The place of a tensor in the file.
#[derive(Clone, Copy)]
pub struct Tensor {
    offset: u64,
    length: usize,
}

impl Weights {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let mut prefix = [0; PREFIX_BYTES as usize];
        file.read_exact_at(&mut prefix, 0)?;
        let header_bytes = u64::from_le_bytes(prefix);
        if header_bytes > MAX_HEADER_BYTES {
            return Err(invalid("it is not a safetensors file; a Git clone needs `git lfs pull`"));
        }
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, PREFIX_BYTES)?;
        let tensors = serde_json::from_slice(&header)?;
        let file_bytes = file.metadata()?.len();
        Ok(Self { file, tensors, data_start: PREFIX_BYTES + header_bytes, file_bytes })
    }

    /// Returns the tensor with this name. Fails unless it has this shape, and is whole.
    pub fn find(&self, name: &str, shape: &[usize]) -> io::Result<Tensor> {
        let info = self.tensors.get(name).filter(|info| info.dtype == "F32" && info.shape == shape);
        let info = info
            .ok_or_else(|| invalid(format!("it has no 32-bit `{name}` of the shape {shape:?}")))?;
        let offset = self.data_start.saturating_add(info.data_offsets[0]);
        let length = shape.iter().copied().fold(1, usize::saturating_mul);
        if offset.saturating_add(length.saturating_mul(FLOAT_BYTES) as u64) > self.file_bytes {
            return Err(invalid("it is cut short"));
        }
        Ok(Tensor { offset, length })
    }

    /// Reads a whole tensor.
    pub fn read(&self, name: &str, shape: &[usize]) -> io::Result<Vec<f32>> {
        let tensor = self.find(name, shape)?;
        let numbers = self.read_row(tensor, 0, tensor.length)?;
        // A copy that was interrupted can have its full size, with zeros in place of the rest.
        if shape.len() > 1 && numbers.iter().rev().take(shape[1]).all(|number| *number == 0.0) {
            return Err(invalid(format!("`{name}` ends in zeros, so the copy is incomplete")));
        }
        Ok(numbers)
    }

    /// Reads one row of a tensor whose rows have `width` numbers.
    pub fn read_row(&self, tensor: Tensor, row: usize, width: usize) -> io::Result<Vec<f32>> {
        if (row + 1) * width > tensor.length {
            return Err(invalid("the tokenizer has a token that the model lacks"));
        }
        let mut bytes = vec![0; width * FLOAT_BYTES];
        self.file.read_exact_at(&mut bytes, tensor.offset + (row * width * FLOAT_BYTES) as u64)?;
        Ok(bytes.as_chunks().0.iter().map(|float| f32::from_le_bytes(*float)).collect())
    }
}
