//! Remembers what the kernels said of the inputs. A chain can name one file many times, and every
//! further attempt at it has the same inputs.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use super::retry::Ask;
use crate::Result;
use crate::verify::{Guests, Question, Verification};

/// It serves one set of options.
#[derive(Default)]
pub(crate) struct Memory {
    /// Each kernel's answer, by an input's bytes.
    answers: RefCell<HashMap<Vec<u8>, Vec<Verification>>>,
    /// All attempts and retries share one boot.
    pub(crate) guests: Guests,
}

impl Memory {
    /// Answers as `ask` would, but shows it no input that it has seen.
    pub(crate) fn ask(
        &self,
        questions: &[Question<'_>],
        ask: Ask<'_>,
    ) -> Result<Vec<Vec<Verification>>> {
        let (mut known, mut seen) = (self.answers.borrow_mut(), HashSet::new());
        let new = questions.iter().filter(|question| {
            question.input.is_none()
                || !known.contains_key(question.bytes) && seen.insert(question.bytes)
        });
        let new = Vec::from_iter(new.map(|question| Question { ..*question }));
        // Even no question would boot a guest.
        let answers = if new.is_empty() { Vec::new() } else { ask(&new)? };
        let mut of_outputs = Vec::new();
        for (question, answer) in new.iter().zip(answers) {
            match question.input {
                Some(_) => _ = known.insert(question.bytes.to_vec(), answer),
                None => of_outputs.push(answer),
            }
        }
        let mut of_outputs = of_outputs.into_iter();
        let answer = |question: &Question<'_>| match question.input {
            Some(_) => known.get(question.bytes).cloned(),
            None => of_outputs.next(),
        };
        Ok(questions.iter().filter_map(answer).collect())
    }

    /// What each kernel said of an input, if they were asked.
    pub fn recall(&self, input: &[u8]) -> Vec<Verification> {
        self.answers.borrow().get(input).cloned().unwrap_or_default()
    }
}
