//! Plays the text scenarios in `scenarios/` against the real planner. `scenarios/README.md` has
//! their commands and expectations.

mod agent;
mod circumstances;
mod cluster;
mod codes;
mod commands;
mod error;
mod expectations;
mod script;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use cluster::Cluster;
use error::ScenarioError;
use expectations::Expectation;
use script::{Kind, Line};

/// What becomes of a message line that is not what the planner says.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Compare,
    Rewrite,
}

#[test]
fn every_scenario_holds() {
    let mode = match env::var("REWRITE").as_deref() {
        Ok("1") => Mode::Rewrite,
        _ => Mode::Compare,
    };

    let failures: Vec<String> = scenario_files()
        .iter()
        .filter_map(|path| failure_of(path, mode))
        .collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n\n"));
}

#[test]
fn every_blocker_code_has_a_scenario() {
    let mut missing = codes::all();
    for path in scenario_files() {
        for line in read(&path) {
            if let Kind::Expectation(text) = line.kind()
                && let Ok(expectation) = Expectation::parse(text)
            {
                missing.retain(|code| expectation.code() != Some(*code));
            }
        }
    }
    assert!(missing.is_empty(), "no scenario expects {missing:?}");
}

fn scenario_files() -> Vec<PathBuf> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios");
    let mut paths: Vec<PathBuf> = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "txt"))
        .collect();
    paths.sort();
    paths
}

fn read(path: &Path) -> Vec<Line> {
    script::parse(&fs::read_to_string(path).unwrap())
}

/// Plays a file up to its first failing line, and describes that failure.
fn failure_of(path: &Path, mode: Mode) -> Option<String> {
    let original = read(path);
    let mut lines = original.clone();
    let mut player = Player::new(mode);

    let mut failure = None;
    for line in &mut lines {
        if let Err(error) = player.play(line) {
            failure = Some(format!(
                "{}:{}: {error}\n  {}\n{}",
                path.display(),
                line.number,
                line.text,
                player.cluster
            ));
            break;
        }
    }

    if lines != original {
        fs::write(path, script::render(&lines)).unwrap();
    }
    failure
}

/// Plays the lines of one scenario in order.
struct Player {
    cluster: Cluster,
    mode: Mode,
    /// A command has run since the last expectation, and the agents may not have seen its effect.
    has_news: bool,
}

impl Player {
    fn new(mode: Mode) -> Player {
        Player {
            cluster: Cluster::new(),
            mode,
            has_news: false,
        }
    }

    fn play(&mut self, line: &mut Line) -> Result<(), ScenarioError> {
        let said = match line.kind() {
            Kind::Remark => return Ok(()),
            Kind::Command(text) => {
                self.has_news = true;
                return commands::run(&mut self.cluster, text);
            }
            Kind::Expectation(text) => self.check(text)?,
        };

        if self.mode == Mode::Rewrite {
            line.message = said;
        } else if line.message != said {
            return Err(ScenarioError::MessageDiffers {
                written: line.message.clone().unwrap_or_default(),
                said: said.unwrap_or_default(),
            });
        }
        Ok(())
    }

    /// Returns the message that belongs under the expectation, if one does.
    fn check(&mut self, text: &str) -> Result<Option<String>, ScenarioError> {
        let expectation = Expectation::parse(text)?;
        if self.has_news {
            self.cluster.tick()?;
            self.has_news = false;
        }
        expectation.check(&mut self.cluster)
    }
}
