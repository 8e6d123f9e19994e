//! Finds a draft model, and checks that it fits the model that it drafts for.

use std::path::Path;

use halfbyte_core::load::Weights;
use halfbyte_core::{Error, Result, TokenId};

use crate::folder::{Fetch, Folder};

/// Opens the model that is to draft for `base`. Made-up weights need no tokenizer.
pub fn open_draft_model(base: &Folder, path: &Path, weights: Weights) -> Result<Folder> {
    let draft = Folder::open(path, Fetch::of(weights), &mut |_| {})?;
    if weights == Weights::Stored {
        check_tokenizers(base, &draft, path)?;
    }
    Ok(draft)
}

/// A draft is token ids, so each must mean the same to both. Their heads may be padded differently.
fn check_tokenizers(base: &Folder, draft: &Folder, path: &Path) -> Result<()> {
    let ours = base.tokenizer()?;
    let theirs = draft.tokenizer()?;
    let ids = (0..ours.vocabulary().max(theirs.vocabulary()) as u32).map(TokenId);
    let mut pieces =
        ids.map(|id| (id.0, [&theirs, &ours].map(|tokenizer| tokenizer.piece(id).map(|(piece, _)| piece))));
    let Some((id, pieces)) = pieces.find(|(_, [in_draft, in_base])| in_draft != in_base) else { return Ok(()) };
    let [in_draft, in_base] = pieces.map(|piece| piece.map_or("unused".into(), |piece| format!("{piece:?}")));
    let problem = format!(
        "cannot draft for {}, since it has another tokenizer: token {id} is {in_draft}, not {in_base}; \
         use a smaller model of the same series",
        base.path().display()
    );
    Err(Error::file(path.display(), problem))
}
