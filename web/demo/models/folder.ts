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

/** Calls `onDrop` with a folder, or loose files, dropped anywhere on the page, unless the chat has taken them. */
export function watchDrops(onDrop: (folder: Promise<Folder>) => void): void {
  const highlight = (on: boolean) => document.body.classList.toggle("dropping", on);
  document.addEventListener("dragover", (event) => {
    if (event.defaultPrevented || !event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    highlight(true);
  });
  document.addEventListener("dragleave", (event) => {
    if (!event.relatedTarget) highlight(false);
  });
  document.addEventListener("drop", (event) => {
    highlight(false);
    if (event.defaultPrevented || !event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    onDrop(droppedFolder(event.dataTransfer));
  });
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
