//! The part of CEL in which people select links: comparisons of a link's hardware with text, joined
//! by `&&`, `||` and `!`. Reading one up front, in place of running it, lets `validate` name what
//! cannot work on a machine that it has never seen.

use crate::net::{Condition, Property};

const MAX_LENGTH: usize = 4096;
const MAX_DEPTH: usize = 16;

/// What each property is called in an expression.
const PROPERTIES: [(&[&str], Property); 5] = [
    (&["mac", "(", "link.permanent_addr", ")"], Property::Mac),
    (&["mac", "(", "link.hardware_addr", ")"], Property::Mac),
    (&["link.driver"], Property::Driver),
    (&["link.bus_path"], Property::BusPath),
    (&["link.pciid"], Property::PciId),
];

/// `None` unless all of the expression is understood.
pub fn parse(expression: &str) -> Option<Condition> {
    if expression.len() > MAX_LENGTH {
        return None;
    }
    let mut parser = Parser { rest: expression };
    let condition = parser.alternatives(0)?;
    parser.rest.trim().is_empty().then_some(condition)
}

/// The path in `disk.dev_path == "PATH"`, if that is the whole expression.
pub fn parse_disk_path(expression: &str) -> Option<String> {
    let mut parser = Parser { rest: expression };
    parser.expect(&["disk.dev_path", "=="])?;
    let path = parser.text()?;
    parser.rest.trim().is_empty().then_some(path)
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    /// Takes these tokens, or nothing.
    fn take(&mut self, tokens: &[&str]) -> bool {
        let after = tokens.iter().try_fold(self.rest, |rest, token| {
            rest.trim_start().strip_prefix(token)
        });
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn expect(&mut self, tokens: &[&str]) -> Option<()> {
        self.take(tokens).then_some(())
    }

    fn alternatives(&mut self, depth: usize) -> Option<Condition> {
        let parts = self.separated("||", |parser| parser.conjunction(depth))?;
        Some(unless_single(parts, Condition::Any))
    }

    fn conjunction(&mut self, depth: usize) -> Option<Condition> {
        let parts = self.separated("&&", |parser| parser.term(depth))?;
        Some(unless_single(parts, Condition::All))
    }

    fn separated<T>(&mut self, by: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.take(&[by]) {
            items.push(item(self)?);
        }
        Some(items)
    }

    fn term(&mut self, depth: usize) -> Option<Condition> {
        if depth > MAX_DEPTH {
            return None;
        }
        if self.take(&["!"]) {
            return Some(Condition::Not(Box::new(self.term(depth + 1)?)));
        }
        if self.take(&["("]) {
            let inner = self.alternatives(depth + 1)?;
            return self.take(&[")"]).then_some(inner);
        }
        // Only physical Ethernet links are ever selected, so the last two are always true.
        let truths: [&[&str]; 3] = [
            &["true"],
            &["link.type", "==", "1"],
            &["link.kind", "==", "\"\""],
        ];
        if truths.iter().any(|tokens| self.take(tokens)) {
            return Some(Condition::All(Vec::new()));
        }
        if self.take(&["glob", "("]) {
            let pattern = self.text()?;
            self.expect(&[","])?;
            let property = self.property()?;
            return self
                .take(&[")"])
                .then_some(Condition::Like(property, pattern));
        }
        match self.property() {
            Some(property) => self.after_property(property),
            None => self.starting_with_text(),
        }
    }

    fn after_property(&mut self, property: Property) -> Option<Condition> {
        let like = |pattern| Condition::Like(property, pattern);
        for (method, before, after) in [
            ("startsWith", "", "*"),
            ("endsWith", "*", ""),
            ("contains", "*", "*"),
        ] {
            if self.take(&[".", method, "("]) {
                let pattern = format!("{before}{}{after}", self.text()?);
                return self.take(&[")"]).then(|| like(pattern));
            }
        }
        if self.take(&["in", "["]) {
            let choices = self.separated(",", |parser| parser.text().map(like))?;
            return self.take(&["]"]).then_some(Condition::Any(choices));
        }
        let compare = self.comparison()?;
        Some(compare(like(self.text()?)))
    }

    fn starting_with_text(&mut self) -> Option<Condition> {
        let text = self.text()?;
        if self.take(&["in", "link.alt_names"]) {
            return Some(Condition::Like(Property::Name, text));
        }
        let compare = self.comparison()?;
        Some(compare(Condition::Like(self.property()?, text)))
    }

    /// What the operator makes of an equality.
    fn comparison(&mut self) -> Option<fn(Condition) -> Condition> {
        if self.take(&["=="]) {
            return Some(|equal| equal);
        }
        self.expect(&["!="])?;
        Some(|equal| Condition::Not(Box::new(equal)))
    }

    fn property(&mut self) -> Option<Property> {
        let (_, property) = PROPERTIES.iter().find(|(tokens, _)| self.take(tokens))?;
        Some(*property)
    }

    /// Text in either kind of quotes. No property has a value that needs an escape.
    fn text(&mut self) -> Option<String> {
        let quote = ["\"", "'"].into_iter().find(|quote| self.take(&[quote]))?;
        let (text, rest) = self.rest.split_once(quote)?;
        self.rest = rest;
        let is_plain = text
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && byte != b'\\');
        is_plain.then(|| text.to_owned())
    }
}

fn unless_single(parts: Vec<Condition>, join: fn(Vec<Condition>) -> Condition) -> Condition {
    match <[Condition; 1]>::try_from(parts) {
        Ok([only]) => only,
        Err(parts) => join(parts),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::{Nic, Pci};

    fn selects(expression: &str) -> Option<bool> {
        let nic = Nic {
            name: "eth0".to_owned(),
            alternative_names: vec!["enp1s0".to_owned()],
            macs: vec!["02:00:00:00:00:0a".to_owned()],
            driver: Some("igc".to_owned()),
            pci: Some(Pci {
                address: "0000:01:00.0".to_owned(),
                vendor: "8086".to_owned(),
                model: "125c".to_owned(),
            }),
            ..Nic::default()
        };
        Some(parse(expression)?.selects(&nic))
    }

    #[test]
    fn the_forms_that_people_write_select_their_link_and_negate() {
        for expression in [
            r#"glob("02:00:*", mac(link.permanent_addr))"#,
            r#"glob('02:*',mac(link.hardware_addr)) && glob("igc", link.driver)"#,
            r#"link.driver == "igc" && mac(link.permanent_addr).startsWith("02:00:")"#,
            r#"mac( link.permanent_addr ) in ["02:00:00:00:00:01", "02:00:00:00:00:0A"]"#,
            r#""0000:01:00.0" == link.bus_path"#,
            "true",
            r#"link.driver == "ice" && link.type == 1 || link.bus_path.endsWith(":00.0")"#,
            "\"enp1s0\" in link.alt_names\n  && link.pciid != \"8086:1521\"\n",
        ] {
            assert_eq!(selects(expression), Some(true), "{expression}");
            assert_eq!(selects(&format!("!({expression})")), Some(false));
        }
    }

    #[test]
    fn an_expression_is_understood_whole_or_not_at_all() {
        for expression in [
            "link.speed_megabits > 1000",
            r#"link.driver == "igc" && link.mtu == 9000u"#,
            r#"link.driver_version == "1""#,
            r#"link.driver == "igc" ? true : false"#,
            r#"link.driver == "igc"#,
            "link.type == 12",
            &"(".repeat(4000),
            "",
        ] {
            assert_eq!(selects(expression), None, "{expression}");
        }
    }
}
