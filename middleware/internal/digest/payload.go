package digest

import (
	"bytes"
	"errors"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"strings"

	"github.com/dedup/dedup/middleware/internal/parser"
)

// ErrBodyTaken means that the request has lost its body on the way to the middleware. See [IsBodyTaken].
var ErrBodyTaken = errors.New("deduphttp: outer middleware or the Caller has read the body and not put it back, " +
	"or has shortened it and not its ContentLength")

// IsBodyTaken reports whether outer middleware has read r's body, and left neither that nor a parsed form for the handler.
// body is what could still be read. To go by that would make different requests the same.
// Without a Content-Length, a body that was taken cannot be told from an empty one.
func IsBodyTaken(r *http.Request, body []byte) bool {
	// A body that outer middleware has decompressed may have any size.
	isShort := int64(len(body)) < r.ContentLength && (len(body) == 0 || r.Header.Get("Content-Encoding") == "")
	return isShort && !HasParsedForm(r, body)
}

// HasParsedForm reports whether outer middleware has parsed r's body as a form, as a check for a CSRF token does.
// body is what could still be read.
func HasParsedForm(r *http.Request, body []byte) bool {
	return hasParsedMultipart(r) || hasParsedURLEncoded(r, body)
}

// FormValues returns the values of a field in r's body, if that is a form. Its error is [ErrBodyTaken].
func FormValues(r *http.Request, body []byte, name string) ([]string, error) {
	p := newPayload(body, Rule{Scope: NamedFields})
	defer p.release()
	err := p.parse(r)
	if err != nil {
		return nil, err
	}
	return p.form.values[name], nil
}

// A payload is the query and the body of a request, parsed as far as they can be.
// Parsing never fails: what is malformed counts byte for byte, and is left for
// the handler to refuse.
type payload struct {
	query    url.Values
	rawQuery string // set only if the query is malformed

	kind      bodyKind
	mediaType string
	params    map[string]string // of the media type
	rawType   string            // set only if the Content-Type is malformed
	body      []byte
	canonical []byte // of a JSON body, if all of it counts
	form      form

	isPlainUpload bool // so its parts have nothing for the remainder

	rule          Rule
	encoder       *jsonEncoder
	hasSortedMaps bool // see connect.go
}

type bodyKind byte

const (
	bodyOpaque bodyKind = 'o'
	bodyForm   bodyKind = 'f' // also for no body
	bodyJSON   bodyKind = 'j'
)

const (
	typeJSON      = "application/json"
	typeForm      = "application/x-www-form-urlencoded"
	typeMultipart = "multipart/form-data"
)

// newPayload must be followed by parse, and in the end by release.
func newPayload(body []byte, rule Rule) *payload {
	return &payload{kind: bodyOpaque, body: body, rule: rule, encoder: newJSONEncoder(rule.Version1)}
}

func (p *payload) release() { p.encoder.release() }

// parse fails only with [ErrBodyTaken].
func (p *payload) parse(r *http.Request) error {
	var err error
	p.query, err = url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		p.rawQuery = r.URL.RawQuery
	}
	// If only a parameter is malformed, ParseMediaType still returns the type.
	contentType := r.Header.Get("Content-Type")
	p.mediaType, p.params, err = mime.ParseMediaType(contentType)
	if err != nil {
		p.rawType = contentType
	}

	switch {
	case hasParsedMultipart(r):
		p.kind = bodyForm
		p.form = formOf(r.MultipartForm)
	case hasParsedURLEncoded(r, p.body):
		p.kind = bodyForm
		p.form.values = r.PostForm
	case IsBodyTaken(r, p.body):
		return ErrBodyTaken
	case len(p.body) == 0:
		p.kind = bodyForm
	default:
		p.parseBody()
	}
	return nil
}

func hasParsedMultipart(r *http.Request) bool {
	return r.MultipartForm != nil && len(r.MultipartForm.Value)+len(r.MultipartForm.File) > 0
}

// hasParsedURLEncoded does not count a form without fields, since that is also what a body that was taken parses to.
func hasParsedURLEncoded(r *http.Request, body []byte) bool {
	if len(body) > 0 || len(r.PostForm) == 0 {
		return false
	}
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	return mediaType == typeForm
}

// parseAsFramework adds the fields that the request's framework finds where net/http finds none.
func (p *payload) parseAsFramework(r *http.Request) {
	framework := parser.From(r.Context())
	if framework == nil {
		return
	}
	if p.rawQuery != "" {
		p.query = framework.ParseValues(p.rawQuery)
		p.rawQuery = ""
	}
	if p.kind == bodyOpaque && r.Header.Get("Content-Encoding") != "" {
		decoded, err := framework.DecodeBody(p.rule.MaxBody)
		if err != nil {
			return
		}
		p.body = decoded
		p.parseBody()
	}
	if p.kind == bodyOpaque && p.mediaType == typeForm {
		p.kind = bodyForm
		p.form.values = framework.ParseValues(string(p.body))
	}
}

// parseBody leaves the kind opaque if the body is neither JSON nor a form.
func (p *payload) parseBody() {
	isJSON := p.parseJSON()
	if !isJSON {
		p.parseForm()
	}
}

// parseJSON reports whether the body is JSON. Like most handlers, it also takes an object or an array
// under the types that fetch and curl -d send by default.
func (p *payload) parseJSON() bool {
	text := skipSpace(bytes.TrimPrefix(p.body, []byte("\ufeff")))
	mislabelled := (p.mediaType == "" || p.mediaType == "text/plain" || p.mediaType == typeForm) &&
		len(text) > 0 && (text[0] == '{' || text[0] == '[')
	if !mislabelled && !p.claimsJSON() {
		return false
	}
	var isValid bool
	if p.rule.Scope == WholePayload {
		p.canonical = p.encoder.encode(text)
		isValid = p.canonical != nil
	} else {
		isValid = validJSON(text)
	}
	if !isValid {
		return false
	}
	p.kind = bodyJSON
	p.body = text
	if mislabelled {
		p.mediaType = typeJSON
	}
	return true
}

func (p *payload) claimsJSON() bool {
	return p.mediaType == typeJSON || strings.HasSuffix(p.mediaType, "+json")
}

func (p *payload) parseForm() {
	switch p.mediaType {
	case typeForm:
		var err error
		p.form.values, err = parseURLEncoded(p.body)
		if err == nil {
			p.kind = bodyForm
		}
	case typeMultipart:
		p.form, p.isPlainUpload = parsePlainUpload(p.body, p.params["boundary"])
		if p.isPlainUpload {
			p.kind = bodyForm
			return
		}
		// With room for the whole body, no file goes to disk.
		parsed, err := multipart.NewReader(bytes.NewReader(p.body), p.params["boundary"]).ReadForm(int64(len(p.body)))
		if err == nil {
			p.kind = bodyForm
			p.form = formOf(parsed)
		}
	}
}

// boundary is empty unless the body is some kind of multipart.
func (p *payload) boundary() string {
	if !strings.HasPrefix(p.mediaType, "multipart/") {
		return ""
	}
	return p.params["boundary"]
}

// otherParams returns the parameters of the media type, but for the two that have rules of their own.
func (p *payload) otherParams() map[string][]string {
	params := map[string][]string{}
	for name, value := range p.params {
		if name != "charset" && name != "boundary" {
			params[name] = []string{value}
		}
	}
	return params
}
