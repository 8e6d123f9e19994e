// Folders from the user's disk, chosen or dropped. Subfolders hold other formats, so only the top level is taken.

export interface Folder {
  name: string;
  files: File[];
}

export function chosenFolder(files: FileList): Folder | undefined {
  const all = [...files];
  const name = all[0]?.webkitRelativePath.split("/")[0];
  if (name === undefined) return undefined;
  return { name, files: all.filter((file) => file.webkitRelativePath.split("/").length <= 2) };
}

const MODEL_FILE = /\.(json|safetensors|bin|gguf)$/i;

/** Calls `onDrop` with a folder, or a model's loose files, dropped on the page. Other files are left to the chat. */
export function watchDrops(onDrop: (folder: Promise<Folder>) => void): void {
  const highlight = (on: boolean) => document.body.classList.toggle("dropping", on);
  document.addEventListener("dragover", (event) => {
    const files = [...(event.dataTransfer?.items ?? [])].filter(({ kind }) => kind === "file");
    // Until the drop, a page learns only each file's type.
    const mayBeModel = !isOnChatBox(event) && files.some(({ type }) => !/^image|pdf$/.test(type));
    highlight(mayBeModel);
    if (mayBeModel) event.preventDefault();
  });
  document.addEventListener("dragleave", (event) => {
    if (!event.relatedTarget) highlight(false);
  });
  document.addEventListener("drop", (event) => {
    highlight(false);
    const transfer = event.dataTransfer;
    if (!transfer) return;
    const hasFolder = [...transfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory);
    const hasModelFile = !isOnChatBox(event) && [...transfer.files].some(({ name }) => MODEL_FILE.test(name));
    if (!hasFolder && !hasModelFile) return;
    event.preventDefault();
    onDrop(droppedFolder(transfer));
  });
}

function isOnChatBox({ target }: DragEvent): boolean {
  return target instanceof Element && target.closest("#composer") !== null;
}

async function droppedFolder(transfer: DataTransfer): Promise<Folder> {
  // The transfer is emptied when the event returns, so it is read before the first await.
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry());
  const [folder] = entries;
  if (entries.length !== 1 || !folder?.isDirectory) {
    return { name: "Dropped files", files: [...transfer.files].filter((_, index) => !entries[index]?.isDirectory) };
  }
  const reader = (folder as FileSystemDirectoryEntry).createReader();
  const files: File[] = [];
  for (;;) {
    const batch = await new Promise<FileSystemEntry[]>(reader.readEntries.bind(reader));
    if (batch.length === 0) return { name: folder.name, files };
    for (const entry of batch.filter((entry): entry is FileSystemFileEntry => entry.isFile)) {
      files.push(await new Promise<File>(entry.file.bind(entry)));
    }
  }
}
