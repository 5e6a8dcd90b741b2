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
	p, err := parse(r, body)
	if err != nil {
		return nil, err
	}
	return p.form.Value[name], nil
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
	form      multipart.Form // of either encoding

	ignoresCaseVariants bool // for each jsonEncoder; see jsoncase.go
	differsInVersion1   bool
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

func parse(r *http.Request, body []byte) (*payload, error) {
	p := &payload{kind: bodyOpaque, body: body}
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
		p.form = *r.MultipartForm
	case hasParsedURLEncoded(r, body):
		p.kind = bodyForm
		p.form.Value = r.PostForm
	case IsBodyTaken(r, body):
		return nil, ErrBodyTaken
	case len(body) == 0:
		p.kind = bodyForm
	default:
		p.parseBody()
	}
	return p, nil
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
func (p *payload) parseAsFramework(r *http.Request, maxBody int64) {
	framework := parser.From(r.Context())
	if framework == nil {
		return
	}
	if p.rawQuery != "" {
		p.query = framework.ParseValues(p.rawQuery)
		p.rawQuery = ""
	}
	if p.kind == bodyOpaque && r.Header.Get("Content-Encoding") != "" {
		decoded, err := framework.DecodeBody(maxBody)
		if err != nil {
			return
		}
		p.body = decoded
		p.parseBody()
	}
	if p.kind == bodyOpaque && p.mediaType == typeForm {
		p.kind = bodyForm
		p.form.Value = framework.ParseValues(string(p.body))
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
	if (!mislabelled && !p.claimsJSON()) || !validJSON(text) {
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
		p.form.Value, err = url.ParseQuery(string(p.body))
		if err == nil {
			p.kind = bodyForm
		}
	case typeMultipart:
		// With room for the whole body, no file goes to disk.
		form, err := multipart.NewReader(bytes.NewReader(p.body), p.params["boundary"]).ReadForm(int64(len(p.body)))
		if err == nil {
			p.kind = bodyForm
			p.form = *form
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

// canonicalJSON returns the canonical form of the body, or of a value in the body.
func (p *payload) canonicalJSON(text []byte) []byte {
	e := newJSONEncoder(text)
	e.ignoresCaseVariants = p.ignoresCaseVariants
	e.encode(text)
	if e.hasCaseVariants {
		p.differsInVersion1 = true
	}
	return e.data
}
