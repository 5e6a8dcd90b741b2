package digest

import (
	"math/rand/v2"
	"strings"
)

// A writer makes bodies that are mostly well-formed and often odd. It returns a number below n for each choice.
// TestDigestsAreThoseOfTheStoredFormat depends on every choice here, so put new kinds of bodies elsewhere.
type writer func(n int) int

func seededWriter(seed uint64) writer {
	source := rand.NewPCG(seed, 0)
	return func(n int) int { return int(source.Uint64() % uint64(n)) }
}

func (w writer) pick(ways ...string) string { return ways[w(len(ways))] }

// mostly returns the usual text nine times in ten.
func (w writer) mostly(usual string, odd ...string) string {
	if w(10) > 0 {
		return usual
	}
	return w.pick(odd...)
}

func (w writer) several(most int, separator string, one func() string) string {
	texts := make([]string, w(most+1))
	for i := range texts {
		texts[i] = one()
	}
	return strings.Join(texts, separator)
}

// damaged changes, adds or drops a byte in one text of four.
func (w writer) damaged(text string) string {
	if text == "" || w(4) > 0 {
		return text
	}
	at := w(len(text))
	other := w.pick("", ",", ":", ";", "{", "}", "]", `"`, `\`, "0", "e", ".", "-", "%", " ", "\t", "\r", "\n", "\x00", "\x1f", "\x7f", "\xff")
	return text[:at] + other + text[at+w(2):]
}

func (w writer) json(depth int) string {
	space := func() string { return w.mostly("", " ", "\r\n\t  ") }
	kinds := 3
	if depth > 0 {
		kinds = 7
	}
	var text string
	switch w(kinds) {
	case 0:
		text = w.pick("true", "false", "null", "1", "1.0", "{}", "[ ]")
	case 1:
		text = w.pick("", "-") + w.pick("0", "7", "10", "1200", "9007199254740993", strings.Repeat("9", 125)) +
			w.pick("", "", ".0", ".50", ".0010", ".000000000001") +
			w.mostly("", "e0", "E+2", "e-10", "e007", "e2147483647", "e2147483648", "e-2147483648", "E-2147483649")
	case 2:
		text = `"` + w.several(4, "", func() string {
			return w.mostly(w.pick("a", "plain text", "é", "😀", `\n`, `\"`, `\\`, `\/`, `\u00E9`, "{,:}"),
				`\ud83d\uDE00`, `\ud83d`, `\ude00`, `\ufffd`, `\u0000`, `\b\f\r\t`, "\xff", "\xc3", "\x7f", strings.Repeat("long ", 25), strings.Repeat("longer ", 80))
		}) + `"`
	case 3:
		text = "[" + w.several(4, ",", func() string { return w.json(depth - 1) }) + "]"
	case 4: // objects with the same names, or nearly so
		names := strings.Split(w.several(4, " ", w.jsonName), " ")
		text = "[" + w.several(4, ",", func() string {
			var members []string
			for _, name := range names {
				members = append(members, `"`+w.mostly(name, "a", "B")+`":`+w.pick("1", "1", w.json(depth-1)))
			}
			return "{" + strings.Join(members, ",") + "}"
		}) + "]"
	default:
		text = "{" + w.several(5, ",", func() string { return space() + `"` + w.jsonName() + `"` + space() + ":" + w.json(depth-1) }) + "}"
	}
	return space() + text + space()
}

func (w writer) jsonName() string {
	return w.mostly(w.pick("a", "A", "b", "B", "ab", "id", "k"),
		"", `\u0061`, "\u212a", "é", "É", "\xff", "\xfe", `\ud800`, `\uD800`, `\"\\ud800\"`, "a.b", strings.Repeat("n", 130), strings.Repeat("n", 1100))
}

func (w writer) urlEncoded() string {
	text := func() string {
		return w.several(2, "", func() string {
			return w.mostly(w.pick("a", "b", "+", "%61", "%C3%a9"), "%", "%4", "%zz", "%26", ";", "=", "é", "\n", strings.Repeat("x%20", 200))
		})
	}
	return w.several(5, "&", func() string { return text() + w.mostly("=", "") + text() })
}

// upload returns a multipart form and its boundary.
func (w writer) upload() (body, boundary string) {
	boundary = w.mostly(w.pick("b", "----WebKitFormBoundary7MA4YWxk"), "-", "--", "a b", "b ", strings.Repeat("b", 71))
	part := func() string {
		content := w.mostly(w.pick("", "text", "é", "two\r\nlines"), "\r\n", "\r", "\r\n\r\n", "a=3D", "--", "--@", "\r\n--@x", "\n--@\n", strings.Repeat("x", 4090))
		name := w.mostly(w.pick(`"a"`, `"b"`), "a", `""`, `"é"`, `"a\"b"`, `"a\\b"`, `"a;b"`, `" a "`, `"a"; size=1`, `"a"; name="b"`, `"a";`)
		fileName := w.pick("", w.mostly(`; filename="f.txt"`, `; filename=""`, `; filename="dir/f"`, `; filename="C:\dir\f"`, `; filename=f; filename*=utf-8''%C3%A9`, `;filename="f"`))
		headers := []string{w.mostly("Content-Disposition: ", "content-disposition:", "CONTENT-DISPOSITION: ", "Content-Disposition:\t", "Content-Disposition:\r\n ") +
			w.mostly("form-data", "Form-Data", "attachment") + "; name=" + name + fileName}
		for range w(3) {
			header := w.mostly(w.pick("Content-Type: text/plain", "Content-Type: text/plain; charset=UTF-8", "Content-Length: 4", "Content-Transfer-Encoding: 8BIT"),
				"Content-Type: text/plain; charset=latin1", "content-type: a/b; charset=utf-16", "Content-Type:", "Content-Type: /", "Content-Length: 0 ",
				"Content-Transfer-Encoding: quoted-printable", "Note: a", `Content-Disposition: form-data; name="c"`)
			headers = append(headers, header)
		}
		if w(4) == 0 {
			headers[0], headers[len(headers)-1] = headers[len(headers)-1], headers[0]
		}
		return "--@" + w.mostly("\r\n", " \r\n", "\n") + strings.Join(headers, "\r\n") + "\r\n\r\n" + content + w.mostly("\r\n", "\n", "")
	}
	body = w.mostly("", "\r\n", "preamble\r\n") + part() + w.several(2, "", part) + w.mostly(w.pick("--@--", "--@--\r\n"), "", "--@", "--@--\n", "--@--\r\nmore", "--@--\r\n--@--")
	return strings.ReplaceAll(body, "@", boundary), boundary
}

// request returns a body of any kind, and its Content-Type.
func (w writer) request() (body, contentType string) {
	switch w(3) {
	case 0:
		body = w.mostly("", "\ufeff") + w.pick(w.json(3), `{"a":`+w.json(2)+`,"b":`+w.json(1)+"}")
		contentType = w.mostly(typeJSON, "", "text/plain", typeForm, "application/ld+json", "text/xml")
	case 1:
		body, contentType = w.urlEncoded(), typeForm
	default:
		var boundary string
		body, boundary = w.upload()
		contentType = w.mostly(typeMultipart, "multipart/mixed") + `; boundary="` + boundary + `"`
	}
	return w.damaged(body), contentType + w.mostly("", "; charset=utf-8", "; charset=latin1", "; charset=utf-16", "; v=2", "; x")
}
