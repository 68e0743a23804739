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
        let kernel_words = words
            .filter(|word| !word.is_empty())
            .take_while(|word| *word != "--");
        Cmdline(kernel_words.map(|word| word.replace('"', "")).collect())
    }

    /// The last value of any of these keys.
    pub fn get(&self, keys: &[&str]) -> Option<&str> {
        self.all(keys).pop().filter(|value| !value.is_empty())
    }

    /// Every value of these keys. To the kernel, `-` and `_` in a key are the same.
    pub fn all(&self, keys: &[&str]) -> Vec<&str> {
        let pairs = self.0.iter().filter_map(|word| word.split_once('='));
        pairs
            .filter(|(key, _)| keys.contains(&key.replace('-', "_").as_str()))
            .map(|(_, value)| value)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_value_wins_and_quotes_protect_spaces() {
        let line = Cmdline::parse("a=1 b=\"x a=9\" my-key=u?q=1&r=2\ta=2 e= -- a=3\n");
        assert_eq!(line.get(&["a"]), Some("2"));
        assert_eq!(line.get(&["b"]), Some("x a=9"));
        assert_eq!(line.get(&["my_key"]), Some("u?q=1&r=2"));
        assert_eq!(line.get(&["e"]), None);
        assert_eq!(line.get(&["absent"]), None);
    }
}
