//! Sorts the messages of both sides. It never waits for the control plane: each call has a thread.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::{env, io, thread};

use client::Client;
use model::limits::MCP_CALLS;
use model::secret;
use parking_lot::{Mutex, RwLock};
use rmcp::model::ErrorCode;
use serde_json::{Value, json};

use super::call::{Call, Continuation, Signal};
use super::{Message, Options, Outlet};

pub(super) struct Relay {
    pub(super) client: Client,
    pub(super) options: Options,
    pub(super) directory: PathBuf,
    to_client: Outlet,
    to_server: RwLock<Option<Outlet>>,
    /// Starts the id of each request that the relay makes itself.
    id_prefix: String,
    tables: Mutex<Tables>,
    pub(super) continuations: Mutex<Vec<Continuation>>,
}

#[derive(Default)]
struct Tables {
    /// By the client's id.
    calls: HashMap<String, Sender<Signal>>,
    /// By our own.
    awaited: HashMap<String, Sender<Signal>>,
    /// How often the relay has reported progress, by its token.
    progress: HashMap<String, u32>,
    ids_given: u64,
}

impl Relay {
    pub(super) fn new(
        client: Client,
        options: Options,
        to_client: Outlet,
        to_server: Outlet,
    ) -> io::Result<Self> {
        let random = secret::random::<12>().map_err(|it| io::Error::other(it.to_string()))?;
        Ok(Self {
            client,
            options,
            directory: env::current_dir()?,
            to_client,
            to_server: RwLock::new(Some(to_server)),
            id_prefix: format!("mcp-{}-", hex::encode(random)),
            tables: Mutex::default(),
            continuations: Mutex::default(),
        })
    }

    pub(super) fn take_from_client(self: &Arc<Self>, written: Message) {
        const FIELDS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
        // A batch could hide a call, and so could `Method`, from a server that ignores letter case.
        let message = written.at(&[]);
        if !has_only(&message, &FIELDS) {
            return self.refuse(
                &json!({ "id": written.at(&["id"]) }),
                "the relay takes one plain JSON-RPC message at a time",
            );
        }
        match message["method"].as_str() {
            Some("tools/call") => self.start_call(message),
            Some("notifications/cancelled")
                if let Some(call) = self.call(&message["params"]["requestId"]) =>
            {
                let _ = call.send(Signal::Cancelled);
            }
            _ => self.send_to_server(message),
        }
    }

    pub(super) fn take_from_server(self: &Arc<Self>, message: Message) {
        match (message.at(&["method"]), message.at(&["id"])) {
            (Value::Null, Value::String(id)) if id.starts_with(&self.id_prefix) => {
                // If its call has ended, the client has had its answer.
                let call = self.tables.lock().awaited.remove(&id);
                call.map(|call| call.send(Signal::Answer(id, message)));
            }
            (method, _) if method == "notifications/progress" => self.pass_progress(message),
            _ => self.send_to_client(message),
        }
    }

    pub(super) fn send_to_client(&self, message: impl Into<Message>) {
        (self.to_client)(message.into());
    }

    pub(super) fn send_to_server(&self, message: Value) {
        self.to_server
            .read()
            .iter()
            .zip([message])
            .for_each(|(send, message)| send(message.into()));
    }

    /// Returns its id. The answer goes to `call`, until [`Self::forget`].
    pub(super) fn request(&self, method: &str, params: &Value, call: &Sender<Signal>) -> String {
        let id = self.new_id();
        self.tables.lock().awaited.insert(id.clone(), call.clone());
        self.send_to_server(
            json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }),
        );
        id
    }

    pub(super) fn forget(&self, id: &str) {
        self.tables.lock().awaited.remove(id);
    }

    pub(super) fn new_id(&self) -> String {
        let mut tables = self.tables.lock();
        tables.ids_given += 1;
        format!("{}{}", self.id_prefix, tables.ids_given)
    }

    pub(super) fn report_progress(&self, token: &Value, message: &str) {
        let mut tables = self.tables.lock();
        let reported = tables.progress.entry(token.to_string()).or_default();
        let params = json!({ "progressToken": token, "progress": *reported, "message": message });
        *reported += 1;
        drop(tables);
        self.send_to_client(
            json!({ "jsonrpc": "2.0", "method": "notifications/progress", "params": params }),
        );
    }

    pub(super) fn cancel_all(&self) {
        self.tables.lock().calls.values().for_each(|call| _ = call.send(Signal::Cancelled));
    }

    pub(super) fn is_idle(&self) -> bool {
        self.tables.lock().calls.is_empty()
    }

    /// Ends the server's input, unless a write to it is stuck.
    pub(super) fn hang_up(&self) {
        self.to_server.try_write().map(|mut outlet| outlet.take());
    }

    /// Progress must only grow, so the server's counts on from the relay's.
    fn pass_progress(&self, written: Message) {
        let mut message = written.at(&[]);
        let token = message["params"]["progressToken"].to_string();
        let Some(reported) = self.tables.lock().progress.get(&token).copied() else {
            return self.send_to_client(written);
        };
        for field in ["progress", "total"] {
            if let Some(own) = message["params"][field].as_f64() {
                message["params"][field] = (own + f64::from(reported)).into();
            }
        }
        self.send_to_client(message);
    }

    fn call(&self, id: &Value) -> Option<Sender<Signal>> {
        self.tables.lock().calls.get(&id.to_string()).cloned()
    }

    fn start_call(self: &Arc<Self>, mut request: Value) {
        const FIELDS: [&str; 6] =
            ["name", "arguments", "_meta", "task", "inputResponses", "requestState"];
        let (id, params) = (request["id"].clone(), request["params"].take());
        if id.is_null() || !params["name"].is_string() || !has_only(&params, &FIELDS) {
            return self.refuse(
                &request,
                "this tool call is malformed, or has a field that cannot be checked",
            );
        }
        let (sender, signals) = mpsc::channel();
        let mut tables = self.tables.lock();
        if tables.calls.len() >= MCP_CALLS.count() || tables.calls.contains_key(&id.to_string()) {
            drop(tables);
            let full = MCP_CALLS.reached("the number of calls under way");
            return self.refuse(&request, &format!("its id is in use, or {full}"));
        }
        tables.calls.insert(id.to_string(), sender.clone());
        drop(tables);
        let token = params["_meta"]["progressToken"].to_string();
        let entry = CallEntry { relay: Arc::clone(self), id: id.to_string(), token };
        let run = move || {
            let entry = entry;
            Call::new(&entry.relay, id, params, (sender, signals)).run();
        };
        if let Err(error) = thread::Builder::new().spawn(run) {
            self.refuse(&request, &format!("the relay cannot take this call: {error}"));
        }
    }

    fn refuse(&self, request: &Value, cause: &str) {
        self.send_to_client(failure(&request["id"], ErrorCode::INVALID_REQUEST, cause));
    }
}

/// Takes a call out of the tables, however it ends.
struct CallEntry {
    relay: Arc<Relay>,
    id: String,
    token: String,
}

impl Drop for CallEntry {
    fn drop(&mut self) {
        let mut tables = self.relay.tables.lock();
        tables.calls.remove(&self.id);
        tables.progress.remove(&self.token);
    }
}

pub(super) fn failure(id: &Value, code: ErrorCode, message: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })
}

fn has_only(object: &Value, fields: &[&str]) -> bool {
    object.as_object().is_some_and(|it| it.keys().all(|key| fields.contains(&key.as_str())))
}
