//! Reads from a test runner's summary how many tests have passed.
//!
//! It knows the runners that print one summary at their end: unittest, pytest, Node's own, Jest,
//! Vitest and Mocha. Cargo prints one for each test program, and only the end of the output is kept.

/// Returns the number of passed tests in the last summary of `output`, if it has one.
pub fn count_passed_tests(output: &str) -> Option<u64> {
    // unittest gives the number of skipped tests on a line after the number that it ran.
    let mut skipped_count = 0;
    for line in output.lines().rev() {
        let is_separator = |c: char| !c.is_alphanumeric();
        let words: Vec<&str> = line.split(is_separator).filter(|word| !word.is_empty()).collect();
        match words[..] {
            ["OK", "skipped", count, ..] => skipped_count = count.parse().ok()?,
            ["Ran", count, "test" | "tests", "in", ..] => {
                return count.parse::<u64>().ok()?.checked_sub(skipped_count);
            }
            ["pass", count] | ["ℹ", "pass", count] | [count, "passing", ..] => {
                return count.parse().ok();
            }
            ["test", "result", ..] => return None,
            ["Tests", ..] | [_, "passed" | "skipped" | "failed", .., "in", _, _] => {
                return Some(number_before(&words, "passed").unwrap_or(0));
            }
            _ => {}
        }
    }
    None
}

fn number_before(words: &[&str], label: &str) -> Option<u64> {
    let pair = words.windows(2).find(|pair| pair[1] == label)?;
    pair[0].parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summaries_of_the_common_runners_are_read() {
        for (output, expected) in [
            ("..\n-----\nRan 2 tests in 0.001s\n\nOK\n", Some(2)),
            ("Ran 3 tests in 0.001s\n\nOK (skipped=2)\n", Some(1)),
            ("Ran 0 tests in 0.000s\n\nOK\n", Some(0)),
            ("===== 12 passed, 1 skipped in 0.12s =====\n", Some(12)),
            ("2 skipped in 0.01s\n", Some(0)),
            ("# tests 3\n# pass 2\n# fail 0\n# duration_ms 50.1\n", Some(2)),
            ("ℹ tests 3\nℹ pass 3\nℹ fail 0\n", Some(3)),
            ("Tests:       1 skipped, 4 passed, 5 total\nTime: 1 s\n", Some(4)),
            ("  7 passing (9ms)\n", Some(7)),
            ("test result: ok. 0 passed; 0 failed; finished in 0.00s\n", None),
            ("ok  \texample.com/a\t0.1s\n", None),
        ] {
            assert_eq!(count_passed_tests(output), expected, "{output}");
        }
    }
}
