package digest

// This file gives the bytes that are hashed. docs/reference/http-details.md tells users what counts in a request.
//
// # Words
//
// A digest is a SHA-256.
//
// A text is its size as a uvarint, and then its bytes.
//
// Values are the number of names, and then for each name in sorted order its text, the number of its values, and their texts.
//
// A letter or a sign in quotes stands for that one byte.
//
// # The whole payload
//
// The digest of a payload covers these, in order:
//
//  1. The text of the query if that is malformed, and otherwise an empty text.
//  2. The query's values.
//  3. If there is a remainder, 'x' and the remainder's values.
//  4. The body.
//
// A body has one of three encodings:
//
//   - A form, or no body at all, is 'f' and the form's values. For each name of files, in sorted order, there
//     follow the name's text, the number of its files, and the files. A file is 'u', the text of its name
//     as it was sent, and the digest of its content.
//   - JSON is 'j', the media type, and the JSON value.
//   - Any other body is 'o', the media type, and the body's text. If it has multipart boundaries, the
//     texts of the pieces between them take the place of that one text.
//
// A binary message of Connect that has a map is first unpacked, if it is in gzip, and has its maps sorted by package protomap.
// If a stored record does not match such a request, the request is also tried as it was sent.
//
// A media type is its text, and the values of its parameters without charset and boundary.
//
// # JSON values
//
//	true, false, null  't', 'f', 'n'
//	a string           's' and its text
//	a number           '#' and a text such as 125e-1
//	an array           '[', its elements, ']'
//	an object          '{' and the digest of its names and values, stably sorted by encoded name
//
// A string that cannot be decoded without loss is 'r' and the text of its literal.
//
// An object may have two members whose names differ only in case, and whose values differ. The digest after its '{' then
// covers 'c', and the names and values stably sorted by name with its case folded. If a stored record
// does not match such a request, the request is also tried with the plain encoding of an object.
//
// # Fields and headers
//
// With Fields or CompareFields, the digest covers two texts for each name, in sorted order. The first is the name. The second
// is what the body has under that name, or else what the query has. That is a JSON value, or else 's' and a text for
// each value, followed by the files.
//
// With CompareHeaders, the digest covers 'h', the text of the digest without the headers, and the values of those
// named headers that were sent. Their names are canonical, and their lines are split at commas and trimmed.
//
// # The remainder
//
// The remainder is what parsing drops, under the names below. A request without a body has none.
//
//	type              a malformed Content-Type, as it is
//	charset           a charset that counts, in lower case
//	parameters        for a form, the values of its media type's parameters without charset and boundary
//	boundary          a multipart boundary that also stands, after "--", where it delimits nothing
//	value <n> <name>  the values of the headers that count, for that name's nth value, from 0
//	file <n> <name>   the same for that name's nth file
//	unnamed           for each part without a name, in order: the values of all its headers, and the digest of its content
//	framing           for a form with text outside its parts or no proper end: the text of each piece between boundaries
//
// Among the headers of a named part, Content-Type stands only for a value whose charset counts. It then holds just
// that charset, in lower case. A JSON body that is valid UTF-8 has no type and no charset in its remainder.
