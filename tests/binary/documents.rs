//! PDF files, long pictures, and what document tools send with them.

use std::io::Cursor;

use base64::prelude::*;
use image::{ImageFormat, RgbImage};
use serde_json::{Value, json};

use crate::families;
use crate::harness::{Server, assert_refused, image_part, text_of, tokens_of, user, with};
use crate::thinking::tokenized;

/// The top half of a page is red, and the rest is left bare.
pub const RED_TOP: &str = "1 0 0 rg 0 50 100 50 re f";
pub const BLUE: &str = "0 0 1 rg 0 0 100 100 re f";

/// Square pages, each with its entries and its drawing. `objects` are numbered from 3.
pub fn pdf(pages: &[(&str, &str)], objects: &[String], trailer: &str) -> Vec<u8> {
    let first = 3 + objects.len();
    let kids =
        String::from_iter((0..pages.len()).map(|index| format!("{} 0 R ", first + 2 * index)));
    let mut all = vec![
        "<</Type/Catalog/Pages 2 0 R>>".into(),
        format!("<</Type/Pages/Kids[{kids}]/Count {}>>", pages.len()),
    ];
    all.extend_from_slice(objects);
    for (entries, drawing) in pages {
        let contents = all.len() + 2;
        all.push(format!(
            "<</Type/Page/Parent 2 0 R/MediaBox[0 0 100 100]/Contents {contents} 0 R{entries}>>"
        ));
        all.push(stream("", drawing));
    }
    let mut file = String::from("%PDF-1.4\n");
    let mut table = format!("xref\n0 {}\n0000000000 65535 f \n", all.len() + 1);
    for (number, object) in (1..).zip(&all) {
        table += &format!("{:010} 00000 n \n", file.len());
        file += &format!("{number} 0 obj\n{object}\nendobj\n");
    }
    let (size, start) = (all.len() + 1, file.len());
    format!(
        "{file}{table}trailer\n<</Size {size}/Root 1 0 R{trailer}>>\nstartxref\n{start}\n%%EOF\n"
    )
    .into()
}

fn stream(entries: &str, data: &str) -> String {
    format!("<<{entries}/Length {}>>\nstream\n{data}\nendstream", data.len())
}

fn png(picture: RgbImage, detail: &str) -> Value {
    let mut file = Cursor::new(Vec::new());
    picture.write_to(&mut file, ImageFormat::Png).unwrap();
    image_part(file.get_ref(), detail)
}

#[test]
fn a_pdfs_pages_are_the_pictures_that_they_show_in_any_spelling() {
    let server = Server::tiny("");
    let answer = |parts: Value| {
        let fields =
            json!({"logprobs": true, "temperature": 0, "max_tokens": 3, "ignore_eos": true});
        tokens_of(&server.chat(&with(&user(parts), fields)))
    };
    let config = std::fs::read(crate::harness::fixture("tiny/processor_config.json")).unwrap();
    let side =
        serde_json::from_slice::<Value>(&config).unwrap()["image_processor"]["size"]["longest_edge"]
            .as_u64()
            .unwrap() as u32;
    let red_where = |is_red: &dyn Fn(u32, u32) -> bool| {
        let colour = |x, y| if is_red(x, y) { [255, 0, 0] } else { [255; 3] }.into();
        png(RgbImage::from_fn(side, side, colour), "auto")
    };
    let expected =
        answer(json!([red_where(&|_, y| y < side / 2), red_where(&|x, _| x >= side / 2)]));

    // A viewer shows neither of these.
    let unseen = "/Annots[<</Subtype/Link/Border[0 0 0]/Rect[0 0 90 20]>>\
                  <</Subtype/FreeText/F 2/Contents(Void)/Rect[0 0 90 20]>>]";
    let file = pdf(&[(unseen, RED_TOP), ("/Rotate 90", RED_TOP)], &[], "");
    let bare = BASE64_STANDARD.encode(&file);
    let url = format!("data:application/pdf;base64,{bare}");
    for part in [
        image_part(&file, "auto"),
        json!({"type": "file", "file": {"filename": "a.pdf", "file_data": url}}),
        json!({"type": "input_file", "file_data": bare}),
    ] {
        for (actual, expected) in answer(json!([part])).into_iter().zip(&expected) {
            assert!(
                actual.0 == expected.0 && (actual.1 - expected.1).abs() < 0.02,
                "{actual:?} for {expected:?}"
            );
        }
    }
}

#[test]
fn a_pdf_that_cannot_be_drawn_whole_is_refused_with_the_cause() {
    let server = Server::tiny("--max-images 2");
    let secret = "(12345678901234567890123456789012)";
    let lock = format!("<</Filter/Standard/V 1/R 2/P -1/O{secret}/U{secret}>>");
    let picture =
        "/Subtype/Image/Width 8/Height 8/BitsPerComponent 8/ColorSpace/DeviceGray/Filter/DCTDecode";
    let uses = "/Resources<</XObject<</X 3 0 R>>>>";
    let field = "/Annots[<</Subtype/Widget/FT/Tx/V(Ann)/Rect[0 0 90 20]>>]";
    let marked = |kind| {
        let mark = format!("/Annots[<</Subtype/{kind}/Contents(Void)/Rect[0 0 90 20]>>]");
        pdf(&[(&mark, "")], &[], "")
    };
    let font = "<</Type/Font/Subtype/Type0/BaseFont/HeiseiMin-W3/Encoding/UniJIS-UCS2-H/DescendantFonts[\
                <</Type/Font/Subtype/CIDFontType0/BaseFont/HeiseiMin-W3/FontDescriptor<</Flags 6>>\
                /CIDSystemInfo<</Registry(Adobe)/Ordering(Japan1)/Supplement 2>>>>]>>";
    let lettered = |font: &str, text| {
        pdf(
            &[("/Resources<</Font<</F 3 0 R>>>>", &format!("BT /F 12 Tf {text} Tj ET"))],
            &[font.into()],
            "",
        )
    };
    let helvetica = |letter| {
        format!(
            "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding<</Differences[65/{letter}]>>>>"
        )
    };
    let changed = |file: Vec<u8>, from: &str, to: &str| {
        String::from_utf8(file).unwrap().replacen(from, to, 1).into_bytes()
    };
    let plain = pdf(&[("", BLUE); 2], &[], "");
    let with_catalog = |file, entry| changed(file, "/Catalog", &format!("/Catalog{entry}"));
    let stale = pdf(&[(&field.replace("/V", "/AP<</N 3 0 R>>/V"), "")], &[stream("", "")], "");
    // Each form draws the next ten times.
    let form = |level: usize| {
        let entries = format!(
            "/Subtype/Form/BBox[0 0 100 100]/Resources<</XObject<</X {} 0 R>>>>",
            level + 4
        );
        stream(&entries, &if level < 12 { "/X Do ".repeat(10) } else { BLUE.into() })
    };
    for (file, cause) in [
        (b"%PDF-1.7\n".into(), "the PDF is damaged"),
        (pdf(&[("", BLUE)], &[lock], "/Encrypt 3 0 R/ID[(a)(a)]"), "the PDF is locked"),
        (
            pdf(&[(uses, "100 0 0 100 0 0 cm /X Do")], &[stream(picture, "no JPEG")], ""),
            "cannot be decoded",
        ),
        (pdf(&[(field, "")], &[], ""), "values that are not drawn"),
        (marked("FreeText"), "notes or marks that are not drawn"),
        (marked("StrikeOut"), "notes or marks that are not drawn"),
        (with_catalog(stale, "/AcroForm<</NeedAppearances true>>"), "values that are not drawn"),
        (with_catalog(plain.clone(), "/NeedsRendering true"), "values that are not drawn"),
        (lettered(font, "<65E5>"), "needs a font"),
        (lettered(&helvetica("aogonek"), "(A)"), "needs a font"),
        (lettered(&helvetica("afii10033"), "(A)"), "needs a font"),
        (plain[..plain.len() / 2].into(), "the PDF is cut short"),
        (changed(plain.clone(), "5 0 R", "9 0 R"), "the PDF is damaged"),
        (
            changed(pdf(&[("", "x^\x07\x07")], &[], ""), "/Length", "/Filter/FlateDecode/Length"),
            "the PDF is damaged",
        ),
        (pdf(&[("", BLUE); 3], &[], ""), "the limit is 2"),
        (pdf(&[(uses, "/X Do")], &Vec::from_iter((0..=12).map(form)), ""), "takes too"),
    ] {
        assert_refused(server.ask(&user(json!([image_part(&file, "low")]))), 400, cause);
    }
    let stored = user(json!([{"type": "file", "file": {"file_id": "file-1"}}]));
    assert_refused(server.ask(&stored), 400, "stores no files");
    let padded = [plain, vec![0; 4096]].concat();
    for file in [padded, lettered(&helvetica("eacute"), "(A B\t)"), lettered(font, "3 Tr <65E5>")] {
        server.chat(&user(json!([image_part(&file, "low")])));
    }
}

#[test]
fn a_long_picture_is_read_in_parts_or_refused() {
    let server = Server::tiny("");
    let count = |part: Value| tokenized(&server, &user(json!([part])))["count"].as_u64().unwrap();
    let [one, two] = [1, 2].map(|copies| {
        let parts = vec![png(RgbImage::new(200, 2048), "auto"); copies];
        tokenized(&server, &user(json!(parts)))["count"].as_u64().unwrap()
    });
    assert_eq!(count(png(RgbImage::new(200, 6000), "auto")), one + 2 * (two - one));
    let bounded = with(&png(RgbImage::new(200, 6000), "auto"), json!({"max_pixels": 12_845_056}));
    assert_eq!(count(bounded), one + 2 * (two - one));
    assert_eq!(count(png(RgbImage::new(200, 6000), "low")), count(png(RgbImage::new(9, 9), "low")));
    let long = user(json!([png(RgbImage::new(6000, 200), "auto")]));
    assert_refused(families::serve("llava-5", "").ask(&long), 400, "too long for this model");
}

#[test]
fn a_parts_own_bounds_on_pixels_are_honoured() {
    let server = families::serve("qwen2.5-vl-hub", "");
    let count = |part: Value| tokenized(&server, &user(json!([part])))["count"].as_u64().unwrap();
    let of_side = |side| png(RgbImage::new(side, side), "auto");
    let [small, large] = [16, 32].map(|side| count(of_side(side)));
    assert!(small < large);
    assert_eq!(count(with(&of_side(32), json!({"max_pixels": 16 * 16}))), small);
    assert_eq!(count(with(&of_side(16), json!({"min_pixels": 32 * 32}))), large);
    assert_eq!(count(with(&of_side(900), json!({"max_pixels": 1 << 30}))), count(of_side(900)));
}

#[test]
fn special_tokens_are_spelt_on_request() {
    let server = Server::tiny("");
    let tokenizer = crate::opinions::tokenizer_of("tiny");
    let added = tokenizer["added_tokens"].as_array().unwrap();
    let special = added.iter().find(|token| token["content"] == "<global-img>").unwrap();
    let request =
        with(&user(json!("Hello")), json!({"logit_bias": {special["id"].to_string(): 100}}));
    assert_eq!(text_of(&server.chat(&request)), "");
    assert_eq!(
        text_of(&server.chat(&with(&request, json!({"skip_special_tokens": false})))),
        "<global-img>"
    );
}
