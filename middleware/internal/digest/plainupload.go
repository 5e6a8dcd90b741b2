package digest

import (
	"bytes"
	"mime"
	"mime/multipart"
	"strings"
	"sync"
)

// A plain upload is a multipart form as browsers and HTTP libraries write it:
//
//   - Its lines end in CRLF, nothing stands around its parts, and its boundary stands only between them.
//   - Each part has a name, and no header that would be in the remainder.
//   - It is well within the limits of multipart.Reader.ReadForm.
//
// Such a body is read here in one pass, with no copy of its files. Any other is left to package multipart and to
// remainder.go, which define the digest. So this file may turn down any body, but must agree with them on those that it takes.

const (
	maxPlainBoundary = 70 // as in RFC 2046
	maxPlainParts    = 1000
	maxPlainHeaders  = 4    // of one part
	maxPlainHead     = 2048 // bytes in the headers of one part
)

const crlf = "\r\n"

var hasRoomForPlainUploads = sync.OnceValue(tryLargestPlainUpload)

// tryLargestPlainUpload asks package multipart whether it takes the most parts and headers
// that a plain upload can have, since GODEBUG can lower its limits.
func tryLargestPlainUpload() bool {
	part := "--b\nContent-Disposition: form-data; name=a; filename=a\n" + strings.Repeat("A: a\n", maxPlainHeaders-1) + "\n\n"
	body := strings.Repeat(part, maxPlainParts) + "--b--"
	_, err := multipart.NewReader(strings.NewReader(body), "b").ReadForm(int64(len(body)))
	return err == nil
}

func parsePlainUpload(body []byte, boundary string) (_ form, isPlain bool) {
	if !isPlainBoundary(boundary) || !hasRoomForPlainUploads() {
		return form{}, false
	}
	delimiter := []byte("--" + boundary)
	rest, isOpened := bytes.CutPrefix(body, delimiter)
	if !isOpened {
		return form{}, false
	}
	f := form{values: map[string][]string{}, files: map[string][]file{}}
	for range maxPlainParts {
		between, after, isDelimited := bytes.Cut(rest, delimiter)
		if !isDelimited {
			break
		}
		p, isPlain := parsePlainPart(between)
		if !isPlain {
			break
		}
		if p.fileName == "" {
			f.values[p.name] = append(f.values[p.name], string(p.content))
		} else {
			f.files[p.name] = append(f.files[p.name], file{name: p.fileName, content: p.content})
		}
		if string(after) == "--" || string(after) == "--"+crlf {
			return f, true
		}
		rest = after
	}
	return form{}, false
}

func isPlainBoundary(boundary string) bool {
	return boundary != "" && len(boundary) <= maxPlainBoundary && !hasControls(boundary) && !strings.Contains(boundary, " ")
}

type plainPart struct {
	name, fileName string
	content        []byte
}

// parsePlainPart is given all that stands between two delimiters.
func parsePlainPart(between []byte) (p plainPart, isPlain bool) {
	between, startsLine := bytes.CutPrefix(between, []byte(crlf))
	between, endsLine := bytes.CutSuffix(between, []byte(crlf))
	head, content, hasHead := bytes.Cut(between, []byte(crlf+crlf))
	if !startsLine || !endsLine || !hasHead || len(head) > maxPlainHead {
		return p, false
	}
	header, isPlain := parsePlainHeader(string(head))
	if !isPlain {
		return p, false
	}
	p.content = content
	p.name, p.fileName = parsePlainDisposition(header.disposition)
	sized := part{size: int64(len(content))}
	switch {
	case p.name == "":
		return p, false
	case header.length != "" && !sized.saysNothing("Content-Length", header.length):
		return p, false
	case header.encoding != "" && !sized.saysNothing("Content-Transfer-Encoding", header.encoding):
		return p, false
	case p.fileName == "" && header.contentType != "":
		return p, charsetOfValue(header.contentType, content) == ""
	default:
		return p, true
	}
}

// A plainHeader has an empty text for a header that was not sent.
type plainHeader struct{ disposition, contentType, length, encoding string }

// parsePlainHeader takes only the headers of a plainHeader, each at most once and on one line.
func parsePlainHeader(head string) (h plainHeader, isPlain bool) {
	for line := range strings.SplitSeq(head, crlf) {
		name, value, _ := strings.Cut(line, ":")
		var field *string
		switch name {
		case "Content-Disposition", "content-disposition":
			field = &h.disposition
		case "Content-Type", "content-type":
			field = &h.contentType
		case "Content-Length", "content-length":
			field = &h.length
		case "Content-Transfer-Encoding", "content-transfer-encoding":
			field = &h.encoding
		default:
			return h, false
		}
		value = strings.Trim(value, " ")
		if *field != "" || value == "" || hasControls(value) {
			return h, false
		}
		*field = value
	}
	return h, true
}

// parsePlainDisposition returns no name unless the header is of form-data, and has no parameters but these two.
func parsePlainDisposition(value string) (name, fileName string) {
	// Nearly all clients spell it in one way, which needs no parser.
	names, hasPrefix := strings.CutPrefix(value, `form-data; name="`)
	names, hasSuffix := strings.CutSuffix(names, `"`)
	name, fileName, _ = strings.Cut(names, `"; filename="`)
	if hasPrefix && hasSuffix && needsNoEscapes(name) && needsNoEscapes(fileName) {
		return name, fileName
	}
	disposition, params, err := mime.ParseMediaType(value)
	if err != nil || disposition != "form-data" || hasOtherParams(params) {
		return "", ""
	}
	return params["name"], params["filename"]
}

func needsNoEscapes(text string) bool {
	return !strings.Contains(text, `"`) && !strings.Contains(text, `\`)
}

func hasControls(text string) bool {
	const del = 0x7f
	for i := range len(text) {
		if text[i] < ' ' || text[i] == del {
			return true
		}
	}
	return false
}
