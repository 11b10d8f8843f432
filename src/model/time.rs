//! Defines the form in which the store keeps times, and converts times and durations to and from
//! the integers that are stored and serialized.

use std::ops::{Add, Sub};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{Result, damaged_value_error};

/// A time, in microseconds since the Unix epoch. Arithmetic on it saturates.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct UnixMicros(i64);

impl UnixMicros {
    /// The start of 1970.
    pub const EPOCH: Self = Self(0);

    /// Returns the time that is this many microseconds after the epoch.
    pub fn from_i64(micros: i64) -> Self {
        Self(micros)
    }

    /// Returns the number of microseconds since the epoch.
    pub fn as_i64(self) -> i64 {
        self.0
    }

    /// Converts the time to a timestamp. Fails if it is outside the range of timestamps.
    pub fn to_timestamp(self) -> Result<Timestamp> {
        Timestamp::from_microsecond(self.0).map_err(|error| damaged_value_error("a time", error))
    }

    /// Returns the time that has passed since `earlier`, or zero if `earlier` is in fact later.
    pub fn saturating_duration_since(self, earlier: Self) -> Duration {
        duration_from_micros(self.0.saturating_sub(earlier.0))
    }

    /// Rounds the time up to a whole number of steps since the epoch.
    pub fn round_up_to(self, step: Duration) -> Self {
        let step_micros = duration_to_micros(step).max(1);
        let until_next_step = self.0.saturating_neg().rem_euclid(step_micros);
        Self(self.0.saturating_add(until_next_step))
    }
}

impl From<Timestamp> for UnixMicros {
    fn from(timestamp: Timestamp) -> Self {
        Self(timestamp.as_microsecond())
    }
}

impl Add<Duration> for UnixMicros {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration_to_micros(duration)))
    }
}

impl Sub<Duration> for UnixMicros {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration_to_micros(duration)))
    }
}

/// Returns the whole microseconds in `duration`, saturating at `i64::MAX`.
pub fn duration_to_micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)
}

/// Returns the duration of this many microseconds, or zero if the number is negative.
pub fn duration_from_micros(micros: i64) -> Duration {
    Duration::from_micros(u64::try_from(micros).unwrap_or(0))
}

/// Serializes a [`Duration`] as a number of microseconds, with `#[serde(with = "…")]`.
pub mod duration_as_micros {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    /// Writes the duration as an integer.
    pub fn serialize<S: Serializer>(duration: &Duration, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_i64(super::duration_to_micros(*duration))
    }

    /// Reads the duration from an integer.
    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
        i64::deserialize(input).map(super::duration_from_micros)
    }
}

/// Serializes a [`Timestamp`] as milliseconds since the Unix epoch, with `#[serde(with = "…")]`.
pub mod timestamp_as_millis {
    use jiff::Timestamp;
    use serde::{Deserialize, Deserializer, Serializer};

    /// Writes the timestamp as an integer.
    pub fn serialize<S: Serializer>(time: &Timestamp, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_i64(time.as_millisecond())
    }

    /// Reads the timestamp from an integer. A value out of range is clamped.
    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Timestamp, D::Error> {
        let millis = i64::deserialize(input)?;
        let nearest = if millis < 0 { Timestamp::MIN } else { Timestamp::MAX };
        Ok(Timestamp::from_millisecond(millis).unwrap_or(nearest))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn arithmetic_saturates() {
        let time = UnixMicros(15);
        assert_eq!(time + Duration::MAX, UnixMicros(i64::MAX));
        assert_eq!(time - Duration::from_micros(20), UnixMicros(-5));
        assert_eq!(time.saturating_duration_since(UnixMicros(5)), Duration::from_micros(10));
        assert_eq!(time.saturating_duration_since(UnixMicros(20)), Duration::ZERO);
        assert_eq!(time.round_up_to(Duration::from_micros(10)), UnixMicros(20));
        assert_eq!(time.round_up_to(Duration::ZERO), time);
        assert!(UnixMicros(i64::MAX).to_timestamp().is_err());
    }

    #[test]
    fn times_and_durations_are_serialized_as_integers() {
        #[derive(Serialize, Deserialize)]
        struct Times(
            UnixMicros,
            #[serde(with = "duration_as_micros")] Duration,
            #[serde(with = "timestamp_as_millis")] Timestamp,
        );

        let json = json!([1_000_000, 2_000_000, 3000]);
        let times: Times = serde_json::from_value(json.clone()).unwrap();
        assert_eq!(times.0.to_timestamp().unwrap().as_second(), 1);
        assert_eq!(times.1, Duration::from_secs(2));
        assert_eq!(times.2.as_second(), 3);
        assert_eq!(json!(times), json);
    }
}
