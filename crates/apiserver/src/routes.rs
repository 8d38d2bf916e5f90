//! Answers an HTTP request, and decides how fresh a read is.

use std::time::Duration;

use http::{Response, header::ACCEPT, request::Parts};
use serde_json::json;
use shoal_seams::Instant;

use crate::{
    ApiServer, Body, Status, Verb, discovery,
    encoding::Form,
    registry::Outcome,
    request::{Request, header, parse_body},
    selector::Filter,
    status::Result,
    watch::{self, Start, wait_until},
};

/// How long the real server lets a read wait for its watch cache.
const CACHE_PATIENCE: Duration = Duration::from_secs(3);

impl ApiServer {
    pub(crate) async fn serve(&self, head: &Parts, body: &[u8]) -> Response<Body> {
        let mut form = Form::default();
        let served = async {
            if let Some(reply) = discovery::serve(head) {
                return reply;
            }
            let request = Request::parse(head, self.user())?;
            form = Form::negotiate(header(&head.headers, &ACCEPT))?;
            let body = parse_body(body)?;
            match request.verb {
                Some(Verb::Delete) if request.name.is_empty() && request.kind.deletes_collections() => {
                    let (objects, revision) =
                        self.write(&request, Verb::Delete, |write| write.delete_collection(&body))?;
                    Ok(form.reply(200, form.list(request.kind, &objects, revision, None)))
                }
                Some(verb) => Ok(written(self.write(&request, verb, |write| write.run(body))?, &request, form)),
                None if !request.name.is_empty() => Ok(form.reply(200, form.object(&*self.read(&request)?))),
                None if request.flag("watch") => Ok(form.reply(200, self.watch(&request, form).await?)),
                None => Ok(form.reply(200, self.page(&request, form).await?)),
            }
        };
        served.await.unwrap_or_else(|status| form.reply(status.code, form.status(&status.to_json())))
    }

    async fn page(&self, request: &Request, form: Form) -> Result<Body> {
        let (filter, version) = (Filter::of(request)?, request.number("resourceVersion")?);
        // A list at any version comes whole.
        let limit = request.number::<usize>("limit")?.filter(|&limit| limit > 0 && version != Some(0));
        let is_exact = request.parameter("resourceVersionMatch").map_or(limit.is_some(), |how| how == "Exact");
        if is_exact && version.is_some() {
            return Err(Status::not_modelled("a list at an exact version"));
        }
        let (revision, after) = match request.parameter("continue") {
            Some(token) => token
                .split_once('/')
                .and_then(|(revision, key)| Some((revision.parse().ok()?, key)))
                .ok_or_else(|| Status::bad_request("invalid continue token"))?,
            None => (self.revision_to_read(request, version).await?, ""),
        };
        let mut objects = self.store().table(request.kind.resource).select(&filter, revision)?;
        objects.retain(|object| *object.key > *after);
        let last = limit.filter(|&limit| limit < objects.len()).and_then(|limit| {
            objects.truncate(limit);
            objects.last()
        });
        let next = last.map(|last| format!("{revision}/{}", last.key));
        Ok(form.list(request.kind, &objects, revision, next).into())
    }

    async fn watch(&self, request: &Request, form: Form) -> Result<Body> {
        if request.flag("sendInitialEvents") {
            return Err(Status::not_modelled("streaming lists"));
        }
        let start = match request.number("resourceVersion")? {
            Some(version @ 1..) => Start::After(version),
            // Unlike a list, a watch with no version cannot turn to etcd.
            version => match self.revision_to_read(request, version.or(Some(self.revision()))).await {
                Ok(revision) => Start::With(revision),
                Err(status) => return Ok(watch::failed(form, &status)),
            },
        };
        watch::open(self, request, form, start)
    }

    /// Waits for the cache to reach `floor`, or else etcd's present revision, and returns where it then is. If it is
    /// too slow, a consistent read goes to etcd and any other fails.
    async fn revision_to_read(&self, request: &Request, floor: Option<u64>) -> Result<u64> {
        let (resource, wanted) = (request.kind.resource, floor.unwrap_or_else(|| self.revision()));
        if floor.is_none() && !self.store().progress_requests {
            return Ok(wanted);
        }
        let catch_up = || self.store().catch_up(resource, wanted);
        let deadline = Instant::now() + CACHE_PATIENCE;
        wait_until(catch_up().map_or(deadline, |arrival| arrival.min(deadline))).await;
        // etcd may have got there only in the meantime.
        catch_up();
        let cached = self.store().table(resource).cached_revision(Instant::now());
        match floor {
            _ if cached >= wanted => Ok(cached),
            None => Ok(self.revision()),
            Some(floor) => Err(Status::too_large(floor, cached)),
        }
    }
}

fn written(outcome: Outcome, request: &Request, form: Form) -> Response<Body> {
    let success = || form.status(&json!({"metadata": {}, "status": "Success"}));
    match outcome {
        Outcome::Created(object) => form.reply(201, form.object(&object)),
        Outcome::Bound(_) => form.reply(201, success()),
        Outcome::Removed(_) if !request.kind.returns_deleted => form.reply(200, success()),
        Outcome::Updated(object) | Outcome::Removed(object) => form.reply(200, form.object(&object)),
    }
}
