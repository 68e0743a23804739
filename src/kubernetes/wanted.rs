//! The setup that the node is asked for: the installed binaries with the config's settings.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    binaries::{Binaries, Binary},
    encryption::encryption_keys,
    last_words::last_words,
    recipe::Recipe,
    supervisor::{Supervisor, arguments},
};
use crate::{
    config::kubernetes::Settings,
    model::{
        Token,
        kubernetes::{Part, Program, Setup},
    },
};

#[derive(Default)]
pub struct Wanted {
    settings: Option<Arc<Settings>>,
    /// A binary that is missing has the default hash.
    pub setup: Setup,
    pub recipes: BTreeMap<Token, Recipe>,
    /// Why the setup cannot run.
    pub refusal: Option<String>,
    /// What each binary last had against its flags.
    answers: BTreeMap<Program, (Part, Option<String>)>,
}

impl Wanted {
    pub fn follow(&mut self, settings: Option<&Arc<Settings>>) {
        if self.settings.as_ref().map(Arc::as_ptr) == settings.map(Arc::as_ptr) {
            return;
        }
        *self = Wanted::default();
        let Some(settings) = settings else {
            return;
        };
        for program in Program::ALL {
            if let Some(recipe) = Recipe::new(settings, program) {
                let part = Part {
                    binary: Token::default(),
                    recipe: recipe.id(),
                };
                self.setup.parts.insert(program, part);
                self.recipes.insert(part.recipe, recipe);
            }
        }
        self.setup.keys = encryption_keys(settings);
        self.settings = Some(settings.clone());
    }

    /// A first launch stops nothing, so only what would replace a `kept` setup is checked.
    pub async fn look_at_binaries(
        &mut self,
        binaries: &mut Binaries,
        supervisors: &[Supervisor],
        kept: Option<&Setup>,
    ) {
        self.refusal = None;
        for supervisor in supervisors {
            let program = supervisor.program;
            let Some(part) = self.setup.parts.get_mut(&program) else {
                continue;
            };
            let installed = binaries.installed(program);
            part.binary = installed
                .as_ref()
                .map(|binary| binary.hash)
                .unwrap_or_default();

            let part = *part;
            let is_change = kept.is_some_and(|kept| kept.parts.get(&program) != Some(&part));
            let refusal = match installed {
                Ok(binary) if is_change => self.ask(supervisor, &binary, part).await,
                Ok(_) => None,
                Err(error) => Some(error.to_string()),
            };
            self.refusal = self.refusal.take().or(refusal);
        }
    }

    async fn ask(
        &mut self,
        supervisor: &Supervisor,
        binary: &Binary,
        part: Part,
    ) -> Option<String> {
        let program = supervisor.program;
        if let Some((asked, answer)) = self.answers.get(&program)
            && *asked == part
        {
            return answer.clone();
        }
        let recipe = &self.recipes[&part.recipe];
        let output = binary
            .ask_version(supervisor.folder.user, &arguments(&recipe.flags))
            .await;
        // A check that cannot be made, or that a signal ends, refuses nothing: the trial still
        // stands between the setup and the cluster.
        let refused = output
            .ok()
            .filter(|output| output.status.code().is_some_and(|code| code != 0));
        let answer = refused.map(|output| {
            let words = last_words(&String::from_utf8_lossy(&output.stderr), Some(recipe));
            let words = words.unwrap_or_else(|| output.status.to_string());
            format!("{program} refuses to start: {words}")
        });
        self.answers.insert(program, (part, answer.clone()));
        answer
    }
}
