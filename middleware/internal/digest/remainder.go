package digest

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/textproto"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// A remainder is what a handler can read in a request, though parsing has dropped it, such as a part without a name.
// It maps a label to the dropped texts. An ordinary request has no remainder, so its digest is the same
// whichever client has written it.
type remainder map[string][]string

func (r remainder) add(label string, text []byte) { r[label] = append(r[label], string(text)) }

func (p *payload) remainder() remainder {
	r := remainder{}
	if len(p.body)+len(p.form.values)+len(p.form.files) == 0 {
		return r // with no body, its type means nothing
	}
	// JSON that is valid UTF-8 has one reading, however its client has spelled the type.
	hasOneReading := func() bool { return p.kind == bodyJSON && utf8.Valid(p.body) }
	if p.rawType != "" && !hasOneReading() {
		r.add("type", []byte(p.rawType))
	}
	if charset := p.params["charset"]; charsetCounts(charset, p.isASCII) && !hasOneReading() {
		r.add("charset", []byte(strings.ToLower(charset)))
	}
	// Any other kind of body has the parameters in its digest already.
	if params := p.otherParams(); p.kind == bodyForm && len(params) > 0 {
		r.add("parameters", appendValues(nil, params))
	}

	if !p.isPlainUpload {
		p.addMultipart(r)
	}
	return r
}

// addMultipart adds what stands around the parts of a body, and in their headers.
func (p *payload) addMultipart(r remainder) {
	boundary := p.boundary()
	framing := framingOf(p.body, boundary)
	if framing.alsoInContent {
		r.add("boundary", []byte(boundary))
	}
	switch {
	case p.kind != bodyForm:
	case !framing.found:
		// If there are files, outer middleware has parsed the form. Of the parts' headers, only the files' are left.
		for name, files := range p.form.files {
			for i, file := range files {
				r.addHeaders(fmt.Sprint("file ", i, " ", name), part{header: file.parsed.Header, size: file.parsed.Size})
			}
		}
	default:
		parts, ok := r.addParts(p.body, boundary)
		if !ok || parts != framing.parts || !framing.tidy {
			r.add("framing", p.appendPieces(nil))
		}
	}
}

// addParts adds what multipart.Reader.ReadForm drops, and returns the number of parts. It reports false for a broken body.
func (r remainder) addParts(body []byte, boundary string) (count int, ok bool) {
	type field struct{ kind, name string }
	var content bytes.Buffer
	seen := map[field]int{}
	reader := multipart.NewReader(bytes.NewReader(body), boundary)
	for ; ; count++ {
		next, err := reader.NextPart()
		if err != nil {
			return count, err == io.EOF //nolint:errorlint // a wrapped io.EOF means that the body broke off
		}
		content.Reset()
		size, err := content.ReadFrom(next)
		if err != nil {
			return count, false
		}
		f := field{"value", next.FormName()}
		if f.name == "" {
			r.add("unnamed", append(appendValues(nil, next.Header), sum(content.Bytes())...))
			continue
		}
		named := part{header: next.Header, size: size}
		if next.FileName() != "" {
			f.kind = "file" // some clients give every file a charset, even an image
		} else {
			named.charset = charsetOfValue(next.Header.Get("Content-Type"), content.Bytes())
		}
		r.addHeaders(fmt.Sprint(f.kind, " ", seen[f], " ", f.name), named)
		seen[f]++
	}
}

// addHeaders adds those of a part's headers that tell a handler something.
func (r remainder) addHeaders(label string, p part) {
	header := maps.Clone(p.header)
	maps.DeleteFunc(header, func(name string, values []string) bool { return len(values) == 1 && p.saysNothing(name, values[0]) })
	// Clients guess a part's media type, each in its own way, so it never counts.
	delete(header, "Content-Type")
	if p.charset != "" {
		header["Content-Type"] = []string{p.charset}
	}
	if len(header) > 0 {
		r.add(label, appendValues(nil, header))
	}
}

// charsetOfValue returns the charset of a part that is no file, in lower case. It is empty unless that counts.
func charsetOfValue(contentType string, content []byte) string {
	_, params, _ := mime.ParseMediaType(contentType)
	if !charsetCounts(params["charset"], func() bool { return isASCII(content) }) {
		return ""
	}
	return strings.ToLower(params["charset"])
}

// charsetCounts reports whether a charset can make the same bytes another text. UTF-8 is
// what is assumed anyway, and ASCII reads the same in all but the other forms of Unicode.
func charsetCounts(charset string, textIsASCII func() bool) bool {
	charset = strings.ToLower(charset)
	switch charset {
	case "", "utf-8", "utf8":
		return false
	}
	return strings.HasPrefix(charset, "utf") || !textIsASCII()
}

// isASCII looks at a form once it is decoded, and leaves out its files.
func (p *payload) isASCII() bool {
	if p.kind == bodyForm {
		for name, values := range p.form.values {
			if !isASCII(name + strings.Join(values, "")) {
				return false
			}
		}
		return true
	}
	return isASCII(p.body)
}

func isASCII[T string | []byte](text T) bool {
	for i := range len(text) {
		if text[i] >= utf8.RuneSelf {
			return false
		}
	}
	return true
}

// A framing is what stands around the parts of a multipart body.
type framing struct {
	found         bool // the boundary is in the body
	parts         int  // the number of lines that open a part
	tidy          bool // the last part is closed, and only white space stands before and after the parts
	alsoInContent bool // the boundary also stands where it delimits nothing, so a handler reads it there
}

func framingOf(body []byte, boundary string) framing {
	delimiter := []byte("--" + boundary)
	if boundary == "" || !bytes.Contains(body, delimiter) {
		return framing{}
	}
	var parts, closings int
	textOutside := false
	for line := range bytes.Lines(body) {
		line = bytes.TrimRight(line, " \t\r\n")
		outside := parts == 0 || closings > 0
		rest, delimits := bytes.CutPrefix(line, delimiter)
		switch {
		case delimits && len(rest) == 0:
			parts++
		case delimits && string(rest) == "--":
			closings++
		case outside && len(line) > 0:
			textOutside = true
		}
	}
	return framing{
		found:         true,
		parts:         parts,
		tidy:          closings == 1 && !textOutside,
		alsoInContent: bytes.Count(body, delimiter) > parts+closings,
	}
}

// A part is a value or a file in a multipart form.
type part struct {
	header  textproto.MIMEHeader
	size    int64
	charset string // only of a value, and only if it counts
}

// saysNothing reports whether a header only repeats what the form already has. Clients
// differ in which of those they send.
func (p part) saysNothing(name, value string) bool {
	switch name {
	case "Content-Disposition":
		_, params, _ := mime.ParseMediaType(value)
		return !hasOtherParams(params)
	case "Content-Length":
		return value == strconv.FormatInt(p.size, 10)
	case "Content-Transfer-Encoding":
		return slices.Contains([]string{"7bit", "8bit", "binary"}, strings.ToLower(value))
	}
	return false
}

// hasOtherParams reports whether a Content-Disposition has more than the names of a field and its file.
func hasOtherParams(params map[string]string) bool {
	for name := range params {
		if name != "name" && name != "filename" {
			return true
		}
	}
	return false
}
