//! The kernel's command line. Pure.

/// Words, in which double quotes protect spaces. What follows `--` is init's.
pub struct Cmdline(Vec<String>);

impl Cmdline {
    pub fn parse(text: &str) -> Cmdline {
        let mut is_quoted = false;
        let words = text.split(|character: char| {
            is_quoted ^= character == '"';
            !is_quoted && character.is_ascii_whitespace()
        });
        Cmdline(
            words
                .filter(|word| !word.is_empty())
                .take_while(|word| *word != "--")
                .map(|word| word.replace('"', ""))
                .collect(),
        )
    }

    /// The last value of any of these keys. To the kernel, `-` and `_` in a key are the same.
    pub fn get(&self, keys: &[&str]) -> Option<&str> {
        let pairs = self.0.iter().filter_map(|word| word.split_once('='));
        pairs
            .rev()
            .find(|(key, _)| keys.contains(&&*key.replace('-', "_")))
            .map(|(_, value)| value)
            .filter(|value| !value.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_value_wins_and_quotes_protect_spaces() {
        let line = Cmdline::parse("a=1 b=\"x a=9\" my-key=u?q=1&r=2\ta=2 e= -- a=3\n");
        let values = ["a", "b", "my_key", "e", "absent"].map(|key| line.get(&[key]));
        assert_eq!(
            values,
            [Some("2"), Some("x a=9"), Some("u?q=1&r=2"), None, None]
        );
    }
}
