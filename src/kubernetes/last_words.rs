//! Why one of the programs stopped, by what it wrote. Pure.

use super::recipe::Recipe;
use crate::{
    config::{kubernetes::is_managed, without_flag_secrets},
    model::ExtraArgs,
    text::shortened,
};

/// In characters.
const LONGEST_REASON: usize = 400;

/// `None` if the program wrote nothing.
pub fn last_words(log: &str, recipe: Option<&Recipe>) -> Option<String> {
    let mut lines = log.lines().skip_while(|line| !is_fatal(line));
    let reason = match lines.next() {
        // A cause of several lines is indented below its entry.
        Some(first) if first.ends_with('<') => {
            let more = lines.map_while(|line| line.strip_prefix('\t'));
            let first = without_header(first).trim_end_matches('<');
            format!("{first}{}", Vec::from_iter(more).join(" "))
        }
        Some(line) => without_header(line).to_owned(),
        None => without_header(log.lines().rfind(|line| !line.trim().is_empty())?).to_owned(),
    };
    // Redaction comes first, since it would not recognize a secret that has been cut in two.
    let reason = without_flag_secrets(&reason, &recipe.map(given_values).unwrap_or_default());
    Some(shortened(&reason, LONGEST_REASON))
}

fn is_fatal(line: &str) -> bool {
    let is_fatal_entry = line.starts_with('F') && without_header(line) != line;
    is_fatal_entry
        || line.contains(r#""command failed""#)
        || ["Error: ", "panic: ", "fatal error: "]
            .iter()
            .any(|start| line.starts_with(start))
}

/// An entry starts like `E0102 15:04:05.000000 17 run.go:72] `.
fn without_header(line: &str) -> &str {
    match line.split_once("] ") {
        Some((header, entry)) if header.contains(".go:") => entry,
        _ => line,
    }
}

/// The flags and the variables, without those that only quorumd sets.
fn given_values(recipe: &Recipe) -> ExtraArgs {
    let mut values = recipe.flags.clone();
    values.retain(|flag, _| !is_managed(flag));
    let variables = recipe.env.iter();
    values.extend(variables.map(|(name, value)| (name.clone(), vec![value.clone()])));
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fatal_entry_is_found_among_others_and_loses_its_header() {
        let noise = "E0102 15:04:05.000000 17 x.go:1] \"Unhandled Error\" err=\"passing\"\n";
        for (words, reason) in [
            (
                "Error: unknown flag: --bad\nUsage:\n",
                "Error: unknown flag: --bad",
            ),
            (
                "E0102 15:04:05.000000 17 run.go:72] \"command failed\" err=<\n\tone\n\ttwo\n >\n",
                "\"command failed\" err=one two",
            ),
            (
                "F0102 15:04:05.000000 17 hooks.go:9] hook failed\ngoroutine 1\n",
                "hook failed",
            ),
            (
                "E0102 15:04:05.000000 17 s.go:3] leaderelection lost\n\n",
                "leaderelection lost",
            ),
        ] {
            assert_eq!(
                last_words(&format!("{noise}{words}"), None).unwrap(),
                reason
            );
        }
        assert_eq!(last_words("\n", None), None);
    }
}
