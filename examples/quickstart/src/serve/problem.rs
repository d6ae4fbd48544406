//! Why a request failed, in the shape that OpenAI's clients read.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use gate_core::Denied;
use serde_json::json;

#[derive(Debug)]
pub enum Problem {
    Denied(Denied),
    Other { status: StatusCode, code: &'static str, message: String },
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self::Other { status, code, message: message.to_string() }
    }

    pub fn invalid(code: &'static str, message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }
}

impl From<Denied> for Problem {
    fn from(denied: Denied) -> Self {
        Self::Denied(denied)
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "model_failed", format!("{error:#}"))
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        match self {
            Self::Denied(denied) => denied.to_response(),
            Self::Other { status, code, message } => {
                let kind = match status {
                    StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
                    StatusCode::INTERNAL_SERVER_ERROR => "api_error",
                    _ => "invalid_request_error",
                };
                let error = json!({"type": kind, "code": code, "message": message, "param": null});
                (status, Json(json!({"type": "error", "error": error}))).into_response()
            }
        }
    }
}
