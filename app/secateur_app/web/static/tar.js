// A chosen folder as one tar. A Blob only refers to its parts, so no file is read into memory.

const BLOCK = 512;
const encode = (text) => new TextEncoder().encode(text);
const padding = (size) => new Uint8Array((BLOCK - (size % BLOCK)) % BLOCK);

function header(name, size, type) {
  const block = new Uint8Array(BLOCK);
  const octal = (offset, width, value) => block.set(encode(value.toString(8).padStart(width, "0")), offset);
  block.set(name.subarray(0, 100));
  octal(100, 7, 0o644);
  octal(124, 12, size);
  block.set(encode(`        ${type}`), 148); // the checksum counts its own place as blanks
  block.set(encode("ustar  "), 257);
  octal(148, 7, block.reduce((sum, byte) => sum + byte));
  return block;
}

export function tar(files) {
  const [folder] = files[0].webkitRelativePath.split("/");
  const parts = files.flatMap((file) => {
    const name = encode(file.webkitRelativePath.slice(folder.length + 1));
    const longName = name.length > 100 ? [header(encode("././@LongLink"), name.length, "L"), name, padding(name.length)] : [];
    return [...longName, header(name, file.size, "0"), file, padding(file.size)];
  });
  return new File([...parts, new Uint8Array(2 * BLOCK)], `${folder}.tar`);
}
