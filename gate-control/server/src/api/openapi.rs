//! Builds the router and its OpenAPI document from one list, so that neither can lack a route.

use std::collections::BTreeMap;

use axum::handler::Handler;
use axum::routing::{self, MethodRouter};
use axum::{Json, Router};
use ledger::Permission;
use model::api::{ErrorBody, IDEMPOTENCY_KEY, Wait};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::Api;

const JSON: &str = "application/json";

type Describe = fn(&mut SchemaGenerator) -> Schema;

pub(super) struct Route {
    method: &'static str,
    path: &'static str,
    /// As the router spells it, where a grant's name may hold slashes.
    pattern: &'static str,
    handler: MethodRouter<Api>,
    summary: &'static str,
    permission: Option<Permission>,
    query: Option<Describe>,
    body: Option<Describe>,
    /// Any one of these.
    answers: Vec<Describe>,
    /// That of an answer which is not JSON.
    media_type: &'static str,
    statuses: &'static [u16],
    /// What `{action}` can be.
    actions: Vec<&'static str>,
}

impl Route {
    pub(super) fn get<T: 'static>(path: &'static str, handler: impl Handler<T, Api>) -> Self {
        Self::new("get", path, routing::get(handler))
    }

    /// A question with a body. It changes nothing.
    pub(super) fn post<B: JsonSchema, T: 'static>(
        path: &'static str,
        handler: impl Handler<T, Api>,
    ) -> Self {
        let body = Some(SchemaGenerator::subschema_for::<B> as Describe);
        Self { body, ..Self::new("post", path, routing::post(handler)) }
    }

    pub(super) fn write<B: JsonSchema, T: 'static>(
        path: &'static str,
        handler: impl Handler<T, Api>,
    ) -> Self {
        Self::post::<B, T>(path, handler).query::<Wait>()
    }

    pub(super) fn does(self, permission: Permission, summary: &'static str) -> Self {
        Self { permission: Some(permission), summary, ..self }
    }

    pub(super) fn query<Q: JsonSchema>(self) -> Self {
        Self { query: Some(Q::json_schema), ..self }
    }

    pub(super) fn gives<A: JsonSchema>(mut self) -> Self {
        self.answers.push(SchemaGenerator::subschema_for::<A>);
        self
    }

    pub(super) fn gives_other(self, media_type: &'static str) -> Self {
        Self { media_type, ..self }
    }

    pub(super) fn statuses(self, statuses: &'static [u16]) -> Self {
        Self { statuses, ..self }
    }

    pub(super) fn actions(self, actions: impl IntoIterator<Item = &'static str>) -> Self {
        Self { actions: actions.into_iter().collect(), ..self }
    }

    pub(super) fn matching(self, pattern: &'static str) -> Self {
        Self { pattern, ..self }
    }

    fn new(method: &'static str, path: &'static str, handler: MethodRouter<Api>) -> Self {
        Self {
            method,
            path,
            pattern: path,
            handler,
            summary: "",
            permission: None,
            query: None,
            body: None,
            answers: Vec::new(),
            media_type: JSON,
            statuses: &[200],
            actions: Vec::new(),
        }
    }

    fn operation(&self, schemas: &mut SchemaGenerator) -> Value {
        let content = match &Vec::from_iter(self.answers.iter().map(|it| it(schemas)))[..] {
            [] => json!({ self.media_type: {} }),
            [schema] => json!({ JSON: { "schema": schema } }),
            several => json!({ JSON: { "schema": { "anyOf": several } } }),
        };
        let mut responses = json!({ "default": {
            "description": "A refusal",
            "content": { JSON: { "schema": schemas.subschema_for::<ErrorBody>() } },
        }});
        for status in self.statuses {
            let meaning = if *status == 202 { "Committed; some gates are pending" } else { "Done" };
            responses[status.to_string()] = json!({ "description": meaning, "content": content });
        }
        let words = self.path.split('/').skip(2).map(|word| word.trim_matches(['{', '}']));
        let mut operation = json!({
            "operationId": Vec::from_iter([self.method].into_iter().chain(words)).join("_"),
            "summary": self.summary,
            "description": self.permission.map(permitted_callers).unwrap_or_default(),
            "parameters": self.parameters(schemas),
            "responses": responses,
        });
        if let Some(body) = self.body {
            operation["requestBody"] = json!({ "content": { JSON: { "schema": body(schemas) } } });
        }
        operation
    }

    fn parameters(&self, schemas: &mut SchemaGenerator) -> Vec<Value> {
        let mut parameters = Vec::new();
        for name in self.path.split('/').filter_map(|it| it.strip_prefix('{')?.strip_suffix('}')) {
            let mut schema = json!({ "type": "string" });
            if name == "action" {
                schema["enum"] = json!(self.actions);
            }
            parameters
                .push(json!({ "name": name, "in": "path", "required": true, "schema": schema }));
        }
        let query = self.query.map(|query| query(schemas).to_value()).unwrap_or_default();
        for (name, schema) in query["properties"].as_object().into_iter().flatten() {
            parameters.push(json!({ "name": name, "in": "query", "schema": schema }));
        }
        if self.body.is_some() && self.query.is_some() {
            let schema = json!({ "type": "string" });
            parameters.push(json!({ "name": IDEMPOTENCY_KEY, "in": "header", "schema": schema }));
        }
        parameters
    }
}

/// The routes, and `/v1/openapi.json`, which anyone may read.
pub(super) fn router(routes: Vec<Route>) -> Router<Api> {
    let document = document(&routes);
    let router = Router::new().route("/v1/openapi.json", routing::get(Json(document)));
    routes.into_iter().fold(router, |router, route| router.route(route.pattern, route.handler))
}

fn document(routes: &[Route]) -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let mut schemas = settings.into_generator();
    let mut paths = BTreeMap::<_, BTreeMap<_, _>>::new();
    for route in routes {
        paths.entry(route.path).or_default().insert(route.method, route.operation(&mut schemas));
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Haltgate",
            "version": env!("CARGO_PKG_VERSION"),
            "license": { "name": env!("CARGO_PKG_LICENSE") },
        },
        "security": [{ "bearer": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "bearer": { "type": "http", "scheme": "bearer" } },
            "schemas": schemas.take_definitions(true),
        },
    })
}

fn permitted_callers(permission: Permission) -> String {
    let roles = permission.roles().iter().map(|role| role.as_str());
    let agents = permission.is_open_to_agents().then_some("a grant's key");
    format!("For: {}.", Vec::from_iter(roles.chain(agents)).join(", "))
}
