// Reads an image as it is attached, so that one which the model would refuse is refused at once.

import type { Attachment } from "./turn.js";

// The package and the server have the same limits.
const MAX_MEBIBYTES = 32;
const MAX_PIXELS = 2 ** 26;

/** Or what is wrong with it. */
export async function readImage(file: File): Promise<Attachment | string> {
  const { name } = file;
  if (file.size > MAX_MEBIBYTES << 20) return `${name} is over ${MAX_MEBIBYTES} MiB. Scale it down.`;
  const url = await dataUrl(file);
  if (url === undefined) return `${name} cannot be read.`;
  // Loading reads only the header, so a vast image is refused before it is decoded.
  const { naturalWidth, naturalHeight } = await header(url);
  if (naturalWidth * naturalHeight > MAX_PIXELS) return `${name} has over 67 megapixels. Scale it down.`;
  // An <img> shows what it can of a file that is cut short, but a bitmap needs all of it.
  const bitmap = await createImageBitmap(file).catch(() => undefined);
  bitmap?.close();
  return bitmap ? { name, url } : `${name} is damaged, or is not an image. Save it again.`;
}

function dataUrl(file: File): Promise<string | undefined> {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.addEventListener("loadend", () => {
      resolve(typeof reader.result === "string" ? reader.result : undefined);
    });
    reader.readAsDataURL(file);
  });
}

function header(url: string): Promise<HTMLImageElement> {
  return new Promise((resolve) => {
    const image = new Image();
    image.onload = image.onerror = () => {
      resolve(image);
    };
    image.src = url;
  });
}
