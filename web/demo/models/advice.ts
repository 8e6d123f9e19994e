// The package's advice names its options. The page names the field that sets each.

const FIELD_OF_OPTION: readonly (readonly [option: string, words: string])[] = [
  ["pass a hub `token`", "under “More options”, give an “Access token”"],
  ["`token`", "“Access token”"],
  ["`contextLength`", "“Context length”, under “More options”"],
  ["`maxPixels`", "“Max image pixels”, under “More options”"],
  ['`embedding: "int8"`', "“Embedding: To int8”, under “More options”"],
  ["`quantizeVision`", "rounding the vision tower"],
  ['`quantize: "int4"`', "“Round dense weights: To int4”"],
  ["`quantize`", "“Round dense weights”"],
  ['`backend: "cpu"`', "“Backend: CPU”"],
  ["`endpoint`", "the network"],
];

export function inPageWords(message: string): string {
  return FIELD_OF_OPTION.reduce((text, [option, words]) => text.replaceAll(option, words), message);
}
