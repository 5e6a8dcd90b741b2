package digest

import (
	"encoding/binary"
	"math/bits"
	"unicode/utf16"
	"unicode/utf8"
)

// escapes has the byte that each letter stands for after a backslash, and 0 for any other letter.
var escapes = [256]byte{'"': '"', '\\': '\\', '/': '/', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}

const unicodeEscapeSize = len(`\u0000`)

// endOfString returns the position after the string whose opening quote is at start, or else malformed.
func endOfString(text []byte, start int) (end int, hasEscapes bool) {
	at := start + 1
	for {
		at = endOfPlain(text, at)
		rest := text[at:]
		switch {
		case len(rest) > 0 && rest[0] == '"':
			return at + 1, hasEscapes
		case len(rest) > 1 && rest[0] == '\\' && escapes[rest[1]] != 0:
			at += 2
		case codeUnit(rest) >= 0:
			at += unicodeEscapeSize
		default:
			return malformed, false
		}
		hasEscapes = true
	}
}

// endOfPlain returns the position of the next quote, backslash or control character, or else the end of text.
//
// It tests eight bytes at once. To subtract n from a byte that is below n sets its high bit, and an XOR first turns the byte
// that is looked for into 0, which is below 1. A borrow may mark later bytes too, but never one before the first true match.
func endOfPlain(text []byte, at int) int {
	const each = 0x0101010101010101
	for ; at+8 <= len(text); at += 8 {
		word := binary.LittleEndian.Uint64(text[at:])
		quotes := (word ^ '"'*each) - each
		backslashes := (word ^ '\\'*each) - each
		controls := word - ' '*each
		matches := (quotes | backslashes | controls) &^ word & (0x80 * each) // a byte that had its high bit before is none
		if matches != 0 {
			return at + bits.TrailingZeros64(matches)/8
		}
	}
	for at < len(text) && text[at] != '"' && text[at] != '\\' && text[at] >= ' ' {
		at++
	}
	return at
}

// appendString appends the canonical form of a valid string, which has its quotes.
func appendString(data, quoted []byte, hasEscapes bool) []byte {
	if !hasEscapes {
		return appendSized(append(data, 's'), quoted[1:len(quoted)-1])
	}
	decoded, lossless := appendUnquoted(append(data, 's', 0), quoted)
	if !lossless {
		return appendSized(append(data, 'r'), quoted)
	}
	return fillInSize(decoded, len(data)+1)
}

// appendUnquoted appends what a valid string says. It reports a loss if the string has
// half of a surrogate pair, or has escapes and is not UTF-8: encoding/json reads both as U+FFFD.
func appendUnquoted(data, quoted []byte) (_ []byte, lossless bool) {
	for at := 1; ; {
		end := endOfPlain(quoted, at)
		data = append(data, quoted[at:end]...)
		if quoted[end] == '"' {
			hasEscapes := at > 1
			return data, !hasEscapes || utf8.Valid(quoted)
		}
		r, size := decodeEscape(quoted[end:])
		if size == 0 {
			return data, false
		}
		data = utf8.AppendRune(data, r)
		at = end + size
	}
}

// decodeEscape decodes the valid escape at the start of text. Its size is 0 for half of a surrogate pair.
func decodeEscape(text []byte) (r rune, size int) {
	if text[1] != 'u' {
		return rune(escapes[text[1]]), 2
	}
	r = codeUnit(text)
	if !utf16.IsSurrogate(r) {
		return r, unicodeEscapeSize
	}
	r = utf16.DecodeRune(r, codeUnit(text[unicodeEscapeSize:]))
	if r == utf8.RuneError {
		return r, 0
	}
	return r, 2 * unicodeEscapeSize
}

// codeUnit decodes an escape such as \u00e9 at the start of text. It is negative if there is none.
func codeUnit(text []byte) rune {
	if len(text) < unicodeEscapeSize || text[0] != '\\' || text[1] != 'u' {
		return -1
	}
	return rune(hexByte(text[2], text[3])<<8 | hexByte(text[4], text[5]))
}

// hexByte decodes two hexadecimal digits. It is negative if either is none.
func hexByte(high, low byte) int { return int(hexDigits[high])<<4 | int(hexDigits[low]) }

// hexDigits has the value of each hexadecimal digit, and -1 for any other byte.
var hexDigits = func() (values [256]int8) {
	for c := range values {
		values[c] = -1
	}
	for value := range int8(16) {
		values["0123456789abcdef"[value]] = value
		values["0123456789ABCDEF"[value]] = value
	}
	return values
}()
