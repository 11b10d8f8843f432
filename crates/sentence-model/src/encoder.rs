//! Runs BERT's layers over lists of tokens, and pools the result into one vector for each list.
//!
//! The tokens of all lists are the rows of one matrix, so no list is padded. Only attention treats
//! each list apart.

use std::io;

use rayon::prelude::*;
use rten_gemm::{BiasVector, GemmExecutor, GemmInputA, GemmInputB, GemmOptions, PackedBMatrix};
use rten_simd::{SimdOp, SimdUnaryOp};
use rten_tensor::Matrix;
use rten_vecmath::{Gelu, Normalize, NormalizeOptions, Softmax, Sum, SumSquare, SumSquareSub};

use crate::files::Config;
use crate::invalid;
use crate::weights::{Tensor, Weights};

pub struct Encoder {
    weights: Weights,
    token_table: Tensor,
    position_table: Vec<f32>,
    /// The embedding that is added to each token of a text that is not one of a pair.
    first_segment: Vec<f32>,
    input_norm: LayerNorm,
    layers: Vec<Layer>,
    /// The length of each token's vector.
    width: usize,
    head_count: usize,
}

struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    attention_output: Linear,
    attention_norm: LayerNorm,
    intermediate: Linear,
    output: Linear,
    output_norm: LayerNorm,
}

struct Linear {
    weight: PackedBMatrix<f32>,
    bias: Vec<f32>,
    input_width: usize,
}

struct LayerNorm {
    weight: Vec<f32>,
    bias: Vec<f32>,
    epsilon: f32,
}

impl Encoder {
    pub fn load(weights: Weights, config: &Config) -> io::Result<Self> {
        let width = config.hidden_size;
        let layers = (0..config.num_hidden_layers).into_par_iter();
        let layers: io::Result<_> =
            layers.map(|index| Layer::load(&weights, config, index)).collect();
        let segments = weights
            .find("embeddings.token_type_embeddings.weight", &[config.type_vocab_size, width])?;
        Ok(Self {
            token_table: weights
                .find("embeddings.word_embeddings.weight", &[config.vocab_size, width])?,
            position_table: weights.read(
                "embeddings.position_embeddings.weight",
                &[config.max_position_embeddings, width],
            )?,
            first_segment: weights.read_row(segments, 0, width)?,
            input_norm: LayerNorm::load(&weights, "embeddings", config)?,
            layers: layers?,
            width,
            head_count: config.num_attention_heads,
            weights,
        })
    }

    /// Returns a vector of length 1 for each list of tokens.
    pub fn embed(&self, token_lists: &[Vec<usize>]) -> io::Result<Vec<Vec<f32>>> {
        let mut states = self.look_up(token_lists)?;
        self.input_norm.apply(&mut states);
        for layer in &self.layers {
            let attended = self.attend(layer, &states, token_lists)?;
            layer.attention_output.add_to(&attended, &mut states)?;
            layer.attention_norm.apply(&mut states);

            let mut expanded = layer.intermediate.apply(&states)?;
            Gelu {}.map_mut(&mut expanded);
            layer.output.add_to(&expanded, &mut states)?;
            layer.output_norm.apply(&mut states);
        }

        let mut rows = states.chunks_exact(self.width);
        let mut vectors = Vec::new();
        for tokens in token_lists {
            let mut sum = vec![0.0; self.width];
            for row in rows.by_ref().take(tokens.len()) {
                add(&mut sum, row);
            }
            // Scaled to length 1, the sum of the rows is the same as their mean.
            let length = SumSquare::new(&sum).dispatch().sqrt().max(f32::MIN_POSITIVE);
            vectors.push(sum.into_iter().map(|component| component / length).collect());
        }
        Ok(vectors)
    }

    /// Returns the first state of each token, which says what it is and where it stands.
    fn look_up(&self, token_lists: &[Vec<usize>]) -> io::Result<Vec<f32>> {
        let mut states = Vec::new();
        for tokens in token_lists {
            for (token, position) in tokens.iter().zip(self.position_table.chunks_exact(self.width))
            {
                let mut state = self.weights.read_row(self.token_table, *token, self.width)?;
                add(&mut state, position);
                add(&mut state, &self.first_segment);
                states.append(&mut state);
            }
        }
        Ok(states)
    }

    /// Returns the result of multi-head self-attention within each list of tokens.
    fn attend(
        &self,
        layer: &Layer,
        states: &[f32],
        token_lists: &[Vec<usize>],
    ) -> io::Result<Vec<f32>> {
        let queries = layer.query.apply(states)?;
        let keys = layer.key.apply(states)?;
        let values = layer.value.apply(states)?;
        let head_width = self.width / self.head_count;
        let scale = 1.0 / (head_width as f32).sqrt();

        let mut attended = vec![0.0; states.len()];
        let mut list_start = 0;
        for token_count in token_lists.iter().map(Vec::len) {
            let mut scores = vec![0.0; token_count * token_count];
            let mut mixed = vec![0.0; token_count * head_width];
            for start in (list_start..list_start + self.width).step_by(head_width) {
                let shape = [token_count, head_width];
                let head_queries = matrix(&queries[start..], shape, [self.width, 1])?;
                let head_keys = matrix(&keys[start..], [head_width, token_count], [1, self.width])?;
                let options = GemmOptions { alpha: scale, ..GemmOptions::default() };
                multiply(&mut scores, head_queries, GemmInputB::Unpacked(head_keys), options)?;
                for row in scores.chunks_exact_mut(token_count) {
                    Softmax::new_mut(row).dispatch();
                }

                let shares = matrix(&scores, [token_count; 2], [token_count, 1])?;
                let head_values =
                    GemmInputB::Unpacked(matrix(&values[start..], shape, [self.width, 1])?);
                multiply(&mut mixed, shares, head_values, GemmOptions::default())?;
                for (target, row) in
                    attended[start..].chunks_mut(self.width).zip(mixed.chunks_exact(head_width))
                {
                    target[..head_width].copy_from_slice(row);
                }
            }
            list_start += token_count * self.width;
        }
        Ok(attended)
    }
}

impl Layer {
    fn load(weights: &Weights, config: &Config, index: usize) -> io::Result<Self> {
        let width = config.hidden_size;
        let inner_width = config.intermediate_size;
        let name = |part: &str| format!("encoder.layer.{index}.{part}");
        let linear =
            |part: &str, inputs, outputs| Linear::load(weights, &name(part), inputs, outputs);
        Ok(Self {
            query: linear("attention.self.query", width, width)?,
            key: linear("attention.self.key", width, width)?,
            value: linear("attention.self.value", width, width)?,
            attention_output: linear("attention.output.dense", width, width)?,
            attention_norm: LayerNorm::load(weights, &name("attention.output"), config)?,
            intermediate: linear("intermediate.dense", width, inner_width)?,
            output: linear("output.dense", inner_width, width)?,
            output_norm: LayerNorm::load(weights, &name("output"), config)?,
        })
    }
}

impl Linear {
    fn load(
        weights: &Weights,
        name: &str,
        input_width: usize,
        output_width: usize,
    ) -> io::Result<Self> {
        let weight = weights.read(&format!("{name}.weight"), &[output_width, input_width])?;
        let transposed = matrix(&weight, [input_width, output_width], [1, input_width])?;
        Ok(Self {
            weight: GemmExecutor::<f32>::new().prepack_b(transposed),
            bias: weights.read(&format!("{name}.bias"), &[output_width])?,
            input_width,
        })
    }

    fn apply(&self, input: &[f32]) -> io::Result<Vec<f32>> {
        let mut output = vec![0.0; input.len() / self.input_width * self.bias.len()];
        self.add_to(input, &mut output)?;
        Ok(output)
    }

    /// Adds the result for each row of `input` to the same row of `output`.
    fn add_to(&self, input: &[f32], output: &mut [f32]) -> io::Result<()> {
        let rows = matrix(
            input,
            [input.len() / self.input_width, self.input_width],
            [self.input_width, 1],
        )?;
        let options = GemmOptions {
            beta: 1.0,
            bias: Some(BiasVector::Row(&self.bias)),
            ..GemmOptions::default()
        };
        multiply(output, rows, GemmInputB::Packed(&self.weight), options)
    }
}

impl LayerNorm {
    fn load(weights: &Weights, parent: &str, config: &Config) -> io::Result<Self> {
        let read =
            |part: &str| weights.read(&format!("{parent}.LayerNorm.{part}"), &[config.hidden_size]);
        Ok(Self { weight: read("weight")?, bias: read("bias")?, epsilon: config.layer_norm_eps })
    }

    fn apply(&self, states: &mut [f32]) {
        let width = self.weight.len();
        for row in states.chunks_exact_mut(width) {
            let mean = Sum::new(row).dispatch() / width as f32;
            let variance = SumSquareSub::new(row, mean).dispatch() / width as f32;
            let options = NormalizeOptions {
                pre_scale_bias: mean,
                scale: 1.0 / (variance + self.epsilon).sqrt(),
                element_scale: Some(&self.weight),
                bias: 0.0,
                element_bias: Some(&self.bias),
            };
            Normalize::new_mut(row, options).dispatch();
        }
    }
}

fn matrix(data: &[f32], shape: [usize; 2], strides: [usize; 2]) -> io::Result<Matrix<'_>> {
    Matrix::from_slice_with_strides(shape, data, strides)
        .map_err(|error| invalid(format!("{error:?}")))
}

fn multiply(
    output: &mut [f32],
    left: Matrix<'_>,
    right: GemmInputB<'_, f32>,
    options: GemmOptions<'_, f32, f32, f32>,
) -> io::Result<()> {
    let result = GemmExecutor::new().gemm(output, GemmInputA::Unpacked(left), right, options);
    result.map_err(|error| invalid(format!("{error:?}")))
}

fn add(sum: &mut [f32], addend: &[f32]) {
    for (total, component) in sum.iter_mut().zip(addend) {
        *total += component;
    }
}
