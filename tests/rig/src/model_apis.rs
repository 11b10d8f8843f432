//! Encodes a scripted reply as the shortest stream of events that each model API allows.

use serde_json::{Value, json};

use crate::ModelReply;

// Every reply reports the same token usage.
const INPUT_TOKENS: u64 = 50;
const OUTPUT_TOKENS: u64 = 5;
const TOTAL_TOKENS: u64 = INPUT_TOKENS + OUTPUT_TOKENS;

/// A function that takes a reply and an id that the conversation has not used yet, and returns the
/// events to stream.
type Encoder = fn(ModelReply, &str) -> Vec<Value>;

/// The encoder for each API, with the suffix of the request paths that belong to that API.
pub const ENCODERS_BY_PATH: [(&str, Encoder); 4] = [
    ("/messages", encode_anthropic_messages),
    ("/responses", encode_openai_responses),
    ("/chat/completions", encode_chat_completions),
    (":streamGenerateContent", encode_gemini),
];

fn encode_anthropic_messages(reply: ModelReply, id: &str) -> Vec<Value> {
    let (block, delta, stop_reason) = match reply {
        ModelReply::Text(text) => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": text}),
            "end_turn",
        ),
        ModelReply::ToolCall(name, arguments) => (
            json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": arguments.to_string()}),
            "tool_use",
        ),
        other => panic!("this API cannot stream {other:?}"),
    };
    let usage = json!({"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS});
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
        json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

fn encode_openai_responses(reply: ModelReply, id: &str) -> Vec<Value> {
    let item = match reply {
        ModelReply::Text(text) => json!({
            "type": "message",
            "id": id,
            "role": "assistant",
            "content": [{"type": "output_text", "text": text}],
        }),
        ModelReply::ToolCall(tool, arguments) => {
            let (namespace, name) = match tool.rsplit_once("__") {
                Some((namespace, name)) => (Some(namespace), name),
                None => (None, tool.as_str()),
            };
            json!({
                "type": "function_call",
                "call_id": id,
                "namespace": namespace,
                "name": name,
                "arguments": arguments.to_string(),
            })
        }
        ModelReply::RunCode(code) => json!({
            "type": "custom_tool_call",
            "call_id": id,
            "namespace": "functions",
            "name": "exec",
            "input": code,
        }),
        other => panic!("this API cannot stream {other:?}"),
    };
    let usage = json!({
        "input_tokens": INPUT_TOKENS,
        "output_tokens": OUTPUT_TOKENS,
        "total_tokens": TOTAL_TOKENS,
    });
    vec![
        json!({"type": "response.created", "response": {"id": id}}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": {"id": id, "usage": usage}}),
    ]
}

fn encode_chat_completions(reply: ModelReply, id: &str) -> Vec<Value> {
    let (delta, finish_reason) = match reply {
        ModelReply::Text(text) => (json!({"role": "assistant", "content": text}), "stop"),
        ModelReply::ToolCall(name, arguments) => {
            let function = json!({"name": name, "arguments": arguments.to_string()});
            let call = json!({"index": 0, "id": id, "type": "function", "function": function});
            (json!({"role": "assistant", "tool_calls": [call]}), "tool_calls")
        }
        other => panic!("this API cannot stream {other:?}"),
    };
    let chunk = |choice: Value, usage: Value| {
        json!({
            "id": id,
            "object": "chat.completion.chunk",
            "created": 1,
            "model": "scripted",
            "choices": [choice],
            "usage": usage,
        })
    };
    let usage = json!({
        "prompt_tokens": INPUT_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": TOTAL_TOKENS,
    });
    vec![
        chunk(json!({"index": 0, "delta": delta, "finish_reason": null}), Value::Null),
        chunk(json!({"index": 0, "delta": {}, "finish_reason": finish_reason}), usage),
        json!("[DONE]"),
    ]
}

fn encode_gemini(reply: ModelReply, _id: &str) -> Vec<Value> {
    let part = match reply {
        ModelReply::Text(text) => json!({"text": text}),
        ModelReply::ToolCall(name, arguments) => {
            json!({"functionCall": {"name": name, "args": arguments}})
        }
        other => panic!("this API cannot stream {other:?}"),
    };
    let candidate = json!({"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"});
    let usage = json!({
        "promptTokenCount": INPUT_TOKENS,
        "candidatesTokenCount": OUTPUT_TOKENS,
        "totalTokenCount": TOTAL_TOKENS,
    });
    vec![json!({"candidates": [candidate], "usageMetadata": usage})]
}
