//! Reads and answers the requests with which Grok asks its user questions, or to accept a plan.

use serde_json::{Map, Value, json};

use crate::agent::protocol::questions_input;
use crate::model::approval::{Decision, PLAN_TOOL, QUESTION_TOOL};

const QUESTIONS_METHOD: &str = "_x.ai/ask_user_question";
const PLAN_METHOD: &str = "_x.ai/exit_plan_mode";

/// Returns the tool and the input to show for `request`, if it is one of the two.
pub fn read(request: &Value) -> Option<(&'static str, Value)> {
    let params = &request["params"];
    match request["method"].as_str()? {
        QUESTIONS_METHOD => Some((QUESTION_TOOL, questions_input(&params["questions"]))),
        PLAN_METHOD => Some((PLAN_TOOL, json!({"plan": params["planContent"]}))),
        _ => None,
    }
}

/// Returns the result that gives Grok the user's decision, if `request` is one of the two.
pub fn answer(request: &Value, decision: &Decision) -> Option<Value> {
    match request["method"].as_str()? {
        QUESTIONS_METHOD | PLAN_METHOD if !decision.is_allowed => {
            Some(json!({"outcome": "cancelled"}))
        }
        QUESTIONS_METHOD => {
            let mut answers = Map::new();
            for (question, answer) in &decision.reply.answers {
                answers.insert(question.clone(), json!([answer]));
            }
            Some(json!({"outcome": "accepted", "answers": answers}))
        }
        PLAN_METHOD => Some(json!({"outcome": "approved"})),
        _ => None,
    }
}
