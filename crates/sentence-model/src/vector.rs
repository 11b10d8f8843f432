//! Packs vectors for storage, and compares a query with packed ones.
//!
//! A vector is packed twice. Its sketch has one bit for each component, and is small enough for a
//! search to read all of them. Its quantized form has one byte, and gives a nearly exact cosine.

const BITS_PER_BYTE: usize = 8;
const BYTE_VALUES: usize = 256;

/// Returns one signed byte for each component, scaled so that the largest uses the whole range.
pub fn quantize(vector: &[f32]) -> Vec<u8> {
    let largest = vector.iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs()));
    let scale = f32::from(i8::MAX) / largest;
    vector.iter().map(|x| ((x * scale).round() as i8).cast_unsigned()).collect()
}

/// Returns one bit for each component, which is set if that is positive.
pub fn sketch(vector: &[f32]) -> Vec<u8> {
    let to_byte =
        |group: &[f32]| (0..).zip(group).map(|(bit, x)| u8::from(*x > 0.0) << bit).sum::<u8>();
    vector.chunks(BITS_PER_BYTE).map(to_byte).collect()
}

/// A vector of length 1, prepared for many comparisons.
pub struct Query {
    vector: Vec<f32>,
    /// For each byte of a sketch and each of its values, the sum of the components that it selects.
    partial_sums: Vec<[f32; BYTE_VALUES]>,
}

impl Query {
    pub fn new(vector: Vec<f32>) -> Self {
        let sums_of = |group: &[f32]| {
            std::array::from_fn(|byte| {
                let selected = group.iter().enumerate().filter(|(bit, _)| byte & (1 << bit) != 0);
                selected.map(|(_, component)| component).sum()
            })
        };
        Self { partial_sums: vector.chunks(BITS_PER_BYTE).map(sums_of).collect(), vector }
    }

    /// Returns the size of a sketch from the same model.
    pub fn sketch_bytes(&self) -> usize {
        self.partial_sums.len()
    }

    /// Returns a score that orders sketches roughly as the cosines of their vectors would.
    #[inline(never)]
    pub fn estimate(&self, sketch: &[u8]) -> f32 {
        // Four sums let the processor do four additions at a time.
        let mut totals = [0.0; 4];
        for (tables, bytes) in
            self.partial_sums.chunks(totals.len()).zip(sketch.chunks(totals.len()))
        {
            for ((total, table), byte) in totals.iter_mut().zip(tables).zip(bytes) {
                *total += table[usize::from(*byte)];
            }
        }
        totals.iter().sum()
    }

    /// Returns the cosine with a quantized vector.
    #[inline(never)]
    pub fn cosine(&self, quantized: &[u8]) -> f32 {
        let mut product = 0.0;
        let mut squared_length = f32::MIN_POSITIVE;
        for (component, byte) in self.vector.iter().zip(quantized) {
            let other = f32::from(byte.cast_signed());
            product += component * other;
            squared_length += other * other;
        }
        product / squared_length.sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit_vector(angle: f32) -> Vec<f32> {
        let wave: Vec<f32> =
            (0..384_u16).map(|index| (f32::from(index) * 1.7 + angle).sin()).collect();
        let length = wave.iter().map(|x| x * x).sum::<f32>().sqrt();
        wave.into_iter().map(|x| x / length).collect()
    }

    #[test]
    fn packed_vectors_keep_their_cosines_and_their_order() {
        let query = Query::new(unit_vector(0.0));
        let angles = [0.0_f32, 0.5, 1.0, 2.0, 3.0];
        for angle in angles {
            assert!((query.cosine(&quantize(&unit_vector(angle))) - angle.cos()).abs() < 0.01);
        }
        let estimates = angles.map(|angle| query.estimate(&sketch(&unit_vector(angle))));
        assert!(estimates.is_sorted_by(|a, b| a > b), "{estimates:?}");
    }
}
