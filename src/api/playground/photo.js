// Reads the file that the user has chosen.

/** The kinds that the server reads. A file whose name has no ending has no type, and on Windows nor has HEIC. */
const SHOWN_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif", "image/bmp"];
const TYPES = [...SHOWN_TYPES, "image/tiff", "image/heic", "image/heif", "application/pdf", ""];

/**
 * @param {File} file
 * @param {boolean} isOnDisk
 * @returns {Promise<import("./state.js").Photo>} It fails with a message for the user.
 */
export async function readPhoto(file, isOnDisk) {
  if (!TYPES.includes(file.type)) {
    const isOfOtherKind = file.type.startsWith("image/");
    const advice = isOfOtherKind ? " that the server reads. Use JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC or PDF" : "";
    throw new Error(`${file.name} is not a picture${advice}.`);
  }
  const url = await dataUrl(file);
  const picture = Object.assign(new Image(), { src: url });
  const canBeShown = await new Promise((resolve) => {
    picture.onload = () => resolve(true);
    picture.onerror = () => resolve(false);
  });
  if (!canBeShown && SHOWN_TYPES.includes(file.type)) throw new Error(`${file.name} is not a picture, or is damaged.`);
  // With any other type, the frame could run the file as a page of this site.
  const viewerUrl = file.type === "application/pdf" && navigator.pdfViewerEnabled ? URL.createObjectURL(file) : undefined;
  return { name: file.name, type: file.type || "image/jpeg", url, isOnDisk, canBeShown, viewerUrl };
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
