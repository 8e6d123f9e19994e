//! A folder that JavaScript reads.

use std::cell::RefCell;
use std::ops::Range;

use halfbyte_core::checkpoint::Source;
use halfbyte_core::load::LoadPlan;
use halfbyte_core::{Error, Pending, Result};
use js_sys::{Reflect, Uint8Array};
use wasm_bindgen::prelude::*;

use crate::boundary::{parse, thrown};

#[wasm_bindgen]
extern "C" {
    /// `Folder` in `src/worker/folder.ts`.
    pub type Folder;

    #[wasm_bindgen(method, getter)]
    fn name(this: &Folder) -> String;

    #[wasm_bindgen(method, catch)]
    async fn size(this: &Folder, file: &str) -> Result<JsValue, JsValue>;

    #[wasm_bindgen(method, catch)]
    async fn list(this: &Folder) -> Result<JsValue, JsValue>;

    #[wasm_bindgen(method, catch)]
    async fn read(this: &Folder, file: &str, start: f64, end: f64) -> Result<JsValue, JsValue>;

    #[wasm_bindgen(method)]
    fn expect(this: &Folder, extents: &str);
}

pub struct Files {
    folder: Folder,
    name: String,
    /// What JavaScript threw. It is thrown again as it is, in place of the error that unwinds the core.
    failure: RefCell<Option<JsValue>>,
}

impl Files {
    pub fn new(folder: Folder) -> Self {
        Self { name: folder.name(), folder, failure: RefCell::default() }
    }

    /// Announces every read of a load, so that downloads can be merged and can run ahead.
    pub fn expect(&self, load_plan: &LoadPlan) {
        let extents = load_plan.extents().map(|(file, bytes)| serde_json::json!([file, bytes.start, bytes.end]));
        self.folder.expect(&serde_json::Value::from_iter(extents).to_string());
    }

    /// Whether JavaScript could not read a file.
    pub fn has_failed(&self) -> bool {
        self.failure.borrow().is_some()
    }

    /// What a call that failed with `error` throws.
    pub fn thrown(&self, error: Error) -> JsValue {
        self.failure.take().unwrap_or_else(|| thrown(error))
    }

    fn fail(&self, file: &str, thrown: JsValue) -> Error {
        self.failure.replace(Some(thrown));
        Error::file(self.path(file), "cannot be read")
    }
}

impl Source for Files {
    fn name(&self) -> &str {
        &self.name
    }

    fn size<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>> {
        Box::pin(async move {
            let size = self.folder.size(file).await.map_err(|thrown| self.fail(file, thrown))?;
            Ok(size.as_f64().map(|size| size as u64))
        })
    }

    fn list(&self) -> Pending<'_, Vec<String>> {
        Box::pin(async move {
            let names = self.folder.list().await.map_err(|thrown| self.fail("", thrown))?;
            parse(&names.as_string().unwrap_or_default())
        })
    }

    fn forget_outage(&self) -> bool {
        let is_outage = |thrown: &mut JsValue| Reflect::get(thrown, &"code".into()).is_ok_and(|code| code == "network");
        self.failure.borrow_mut().take_if(is_outage).is_some()
    }

    fn read<'a>(&'a self, file: &'a str, range: Range<u64>) -> Pending<'a, Vec<u8>> {
        Box::pin(async move {
            let read = self.folder.read(file, range.start as f64, range.end as f64).await;
            let bytes = read.map_err(|thrown| self.fail(file, thrown))?.unchecked_into::<Uint8Array>().to_vec();
            let whole = bytes.len() as u64 == range.end - range.start;
            if whole { Ok(bytes) } else { Err(Error::file(self.path(file), "shrank while it was being read")) }
        })
    }
}
