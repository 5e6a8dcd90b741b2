package deduphttp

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

var errBodyTaken = errors.New("deduphttp: outer middleware or the Caller has read the body and not put it back, or has shortened it and not its ContentLength")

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

	ignoresTwins bool // see jsonEncoder
	hasTwins     bool // set by a digest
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

func payloadOf(req *request) (*payload, error) {
	p := &payload{kind: bodyOpaque, body: req.body}
	var err error
	if p.query, err = url.ParseQuery(req.URL.RawQuery); err != nil {
		p.rawQuery = req.URL.RawQuery
	}
	// With a malformed parameter the type is still returned.
	contentType := req.Header.Get("Content-Type")
	if p.mediaType, p.params, err = mime.ParseMediaType(contentType); err != nil {
		p.rawType = contentType
	}
	// Outer middleware may have read the body, as to look for a CSRF token. To go by
	// what it left would make different requests the same.
	switch {
	case hasParsedUpload(req.Request):
		p.kind, p.form = bodyForm, *req.MultipartForm
	case hasParsedForm(req.Request, req.body):
		p.kind, p.form.Value = bodyForm, req.PostForm
	case isBodyTaken(req.Request, req.body):
		return nil, errBodyTaken
	case len(req.body) == 0:
		p.kind = bodyForm
	default:
		p.parseBody()
	}
	return p, nil
}

func hasParsedUpload(r *http.Request) bool {
	return r.MultipartForm != nil && len(r.MultipartForm.Value)+len(r.MultipartForm.File) > 0
}

// hasParsedForm takes what could be read of r's body. A form without fields does not count,
// since that is what parsing a body that was taken gives.
func hasParsedForm(r *http.Request, body []byte) bool {
	if len(body) > 0 || len(r.PostForm) == 0 {
		return false
	}
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	return mediaType == typeForm
}

// isBodyTaken reports whether outer middleware has read r's body, and left neither that nor a parsed form for the handler.
func isBodyTaken(r *http.Request, body []byte) bool {
	// A body that outer middleware has decompressed may have any size.
	isShort := int64(len(body)) < r.ContentLength && (len(body) == 0 || r.Header.Get("Content-Encoding") == "")
	return isShort && !hasParsedUpload(r) && !hasParsedForm(r, body)
}

// asHandlerReads returns p with the fields that a framework finds where net/http finds none.
func (p *payload) asHandlerReads(req *request, maxBody int64) *payload {
	framework := parser.From(req.ctx)
	if framework == nil {
		return p
	}
	if p.rawQuery != "" {
		p.query, p.rawQuery = framework.ParseValues(p.rawQuery), ""
	}
	if p.kind == bodyOpaque && req.Header.Get("Content-Encoding") != "" {
		decoded, err := framework.DecodeBody(maxBody)
		if err != nil {
			return p
		}
		p.body = decoded
		p.parseBody()
	}
	if p.kind == bodyOpaque && p.mediaType == typeForm {
		p.kind, p.form.Value = bodyForm, framework.ParseValues(string(p.body))
	}
	return p
}

func (p *payload) parseBody() {
	isJSON := p.parseJSON()
	if !isJSON {
		p.parseForm()
	}
}

// parseJSON also takes an object or array under the types that fetch and curl -d
// send by default, since most handlers do.
func (p *payload) parseJSON() bool {
	text := skipSpace(bytes.TrimPrefix(p.body, []byte("\ufeff")))
	mislabelled := (p.mediaType == "" || p.mediaType == "text/plain" || p.mediaType == typeForm) &&
		len(text) > 0 && (text[0] == '{' || text[0] == '[')
	if (!mislabelled && !p.claimsJSON()) || !validJSON(text) {
		return false
	}
	if p.kind, p.body = bodyJSON, text; mislabelled {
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
		if p.form.Value, err = url.ParseQuery(string(p.body)); err == nil {
			p.kind = bodyForm
		}
	case typeMultipart:
		// With room for the whole body, no file goes to disk.
		form, err := multipart.NewReader(bytes.NewReader(p.body), p.params["boundary"]).ReadForm(int64(len(p.body)))
		if err == nil {
			p.kind, p.form = bodyForm, *form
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

// otherParams are those of the media type that have no rule of their own.
func (p *payload) otherParams() map[string][]string {
	params := map[string][]string{}
	for name, value := range p.params {
		if name != "charset" && name != "boundary" {
			params[name] = []string{value}
		}
	}
	return params
}
