//! Errors in the shape that OpenAI's clients read.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    code: Option<&'static str>,
    param: Option<String>,
    message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code: Some(code), param: None, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self { status: StatusCode::BAD_REQUEST, code: None, param: None, message: message.to_string() }
    }

    /// `problem` follows the field's name.
    pub fn of_field(param: &str, problem: impl Display) -> Self {
        Self { param: Some(param.to_owned()), ..Self::invalid(format!("`{param}` {problem}")) }
    }

    /// Frameworks take this for the end of the road. LiteLLM knows it by its first words, and LangChain by the code, which
    /// it too looks for in the message.
    pub fn too_long(cause: impl Display) -> Self {
        let message = format!("This model's maximum context length is exceeded (context_length_exceeded): {cause}");
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
    }

    pub fn body(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, super::json_response(&self.body())).into_response()
    }
}
