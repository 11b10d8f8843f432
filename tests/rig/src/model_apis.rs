//! The least that a model has to stream for one step, in each API.

use serde_json::{Value, json};

use crate::ModelReply;

/// Takes a step and an id that is new to the conversation, and gives the events.
type Dialect = fn(ModelReply, &str) -> Vec<Value>;

pub const ENCODERS_BY_PATH: [(&str, Dialect); 4] = [
    ("/messages", anthropic_messages),
    ("/responses", openai_responses),
    ("/chat/completions", chat_completions),
    (":streamGenerateContent", gemini),
];

fn anthropic_messages(step: ModelReply, id: &str) -> Vec<Value> {
    let (block, delta, stop) = match step {
        ModelReply::Text(text) => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": text}),
            "end_turn",
        ),
        ModelReply::ToolCall(name, input) => (
            json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
            "tool_use",
        ),
        other => panic!("this API cannot stream {other:?}"),
    };
    let usage = json!({"input_tokens": 50, "output_tokens": 5});
    let message = json!({
        "id": id,
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "content": [],
        "usage": usage,
    });
    vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

fn openai_responses(step: ModelReply, id: &str) -> Vec<Value> {
    let item = match step {
        ModelReply::Text(text) => {
            json!({
                "type": "message",
                "id": id,
                "role": "assistant",
                "content": [{"type": "output_text", "text": text}],
            })
        }
        ModelReply::ToolCall(tool, input) => {
            let (namespace, name) =
                tool.rsplit_once("__").map_or((None, &*tool), |(a, b)| (Some(a), b));
            json!({
                "type": "function_call",
                "call_id": id,
                "namespace": namespace,
                "name": name,
                "arguments": input.to_string(),
            })
        }
        ModelReply::RunCode(code) => {
            json!({
                "type": "custom_tool_call",
                "call_id": id,
                "namespace": "functions",
                "name": "exec",
                "input": code,
            })
        }
        other => panic!("this API cannot stream {other:?}"),
    };
    let usage = json!({"input_tokens": 50, "output_tokens": 5, "total_tokens": 55});
    vec![
        json!({"type": "response.created", "response": {"id": id}}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": {"id": id, "usage": usage}}),
    ]
}

fn chat_completions(step: ModelReply, id: &str) -> Vec<Value> {
    let (delta, finish) = match step {
        ModelReply::Text(text) => (json!({"role": "assistant", "content": text}), "stop"),
        ModelReply::ToolCall(name, input) => {
            let function = json!({"name": name, "arguments": input.to_string()});
            let call = json!({"index": 0, "id": id, "type": "function", "function": function});
            (json!({"role": "assistant", "tool_calls": [call]}), "tool_calls")
        }
        other => panic!("this API cannot stream {other:?}"),
    };
    let chunk = |delta: Value, finish: Option<&str>| {
        let usage = finish
            .map(|_| json!({"prompt_tokens": 50, "completion_tokens": 5, "total_tokens": 55}));
        let choice = json!({"index": 0, "delta": delta, "finish_reason": finish});
        json!({
            "id": id,
            "object": "chat.completion.chunk",
            "created": 1,
            "model": "scripted",
            "choices": [choice],
            "usage": usage,
        })
    };
    vec![chunk(delta, None), chunk(json!({}), Some(finish)), json!("[DONE]")]
}

fn gemini(step: ModelReply, _: &str) -> Vec<Value> {
    let part = match step {
        ModelReply::Text(text) => json!({"text": text}),
        ModelReply::ToolCall(name, input) => json!({"functionCall": {"name": name, "args": input}}),
        other => panic!("this API cannot stream {other:?}"),
    };
    let candidate = json!({"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"});
    vec![json!({"candidates": [candidate], "usageMetadata": {"totalTokenCount": 55}})]
}
