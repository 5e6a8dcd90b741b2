package dedupfiber

import (
	"bytes"
	"io"
	"math"
	"net/http"
	"net/url"

	"github.com/gofiber/fiber/v3"
	"github.com/valyala/fasthttp"

	"github.com/dedup/dedup/middleware/internal/outcome"
)

// attachBody gives r the body as it was sent, and leaves it in c for the handler.
func attachBody(c fiber.Ctx, r *http.Request) {
	request := c.Request()
	if size := sizeOfParsedFiles(c); size > 0 {
		// The body is at least this long, which may be enough to tell that it is over MaxBody.
		r.Body = &parsedUpload{request: request}
		r.ContentLength = size
		return
	}
	if !request.IsBodyStream() {
		// If the server has parsed a multipart form, this encodes it again, at another length.
		body := request.Body()
		r.Body = outcome.HeldBody(body)
		r.ContentLength = int64(len(body))
		return
	}
	r.Body = io.NopCloser(&streamedBody{ctx: c})
	r.ContentLength = -1
	if !c.IsMultipart() {
		// By the declared length, deduphttp notices a body that outer middleware has taken from the stream.
		r.ContentLength = max(int64(request.Header.ContentLength()), -1)
	}
}

// sizeOfParsedFiles returns 0 unless the server has parsed the request as a multipart form.
func sizeOfParsedFiles(c fiber.Ctx) (size int64) {
	request := c.Request()
	if !c.IsMultipart() || request.IsBodyStream() {
		return 0
	}
	// These are the server's own conditions. For any other request, MultipartForm would begin to parse.
	isParsed := !c.App().Config().DisablePreParseMultipartForm && request.Header.ContentLength() > 0 && len(request.Header.ContentEncoding()) == 0
	if !isParsed {
		return 0
	}
	form, err := request.MultipartForm()
	if err != nil {
		return 0
	}
	for _, files := range form.File {
		for _, file := range files {
			size += file.Size
		}
	}
	return size
}

// A parsedUpload encodes the server's form again only when it is needed, since that reads all files into memory.
type parsedUpload struct {
	request *fasthttp.Request
	encoded *outcome.Body // nil until it is needed
}

func (u *parsedUpload) body() *outcome.Body {
	if u.encoded == nil {
		u.encoded = outcome.HeldBody(u.request.Body())
	}
	return u.encoded
}

func (u *parsedUpload) Read(p []byte) (int, error)       { return u.body().Read(p) }
func (u *parsedUpload) Whole() (content []byte, ok bool) { return u.body().Whole() }
func (*parsedUpload) Close() error                       { return nil }

// A streamedBody leaves the request's stream alone until it is read, since the request may need no protection.
type streamedBody struct {
	ctx    fiber.Ctx
	unread *bytes.Reader // nil until the first Read
	err    error
}

func (b *streamedBody) Read(p []byte) (int, error) {
	if b.unread == nil {
		var body []byte
		body, b.err = bufferBody(b.ctx)
		b.unread = bytes.NewReader(body)
	}
	if b.err != nil {
		return 0, b.err
	}
	return b.unread.Read(p)
}

// bufferBody reads the request's stream to its end, and leaves a new stream of the same bytes for the handler.
func bufferBody(c fiber.Ctx) ([]byte, error) {
	request := c.Request()
	if !request.IsBodyStream() { // a webhook's id has read it
		return request.Body(), nil
	}
	// With StreamRequestBody the server enforces no limit, and Body would return an error as its text.
	limit := min(int64(c.App().Config().BodyLimit), math.MaxInt64-1)
	if int64(request.Header.ContentLength()) > limit {
		return nil, &http.MaxBytesError{Limit: limit}
	}
	stream := request.BodyStream()
	body, err := io.ReadAll(io.LimitReader(stream, limit+1))
	// Under ReportOnly the handler runs also after a failure, and must read what it would have read without a mode.
	if err != nil {
		broken, breaker := io.Pipe()
		breaker.CloseWithError(err)
		request.SetBodyStream(io.MultiReader(bytes.NewReader(body), broken), -1)
		return nil, err
	}
	if int64(len(body)) > limit {
		request.SetBodyStream(io.MultiReader(bytes.NewReader(body), stream), -1)
		return nil, &http.MaxBytesError{Limit: limit}
	}
	if len(body) == 0 && c.IsMultipart() {
		return encodeParsedForm(c)
	}
	request.SetBodyStream(bytes.NewReader(body), len(body))
	return body, nil
}

// encodeParsedForm is for a multipart form that outer middleware has read from the stream.
func encodeParsedForm(c fiber.Ctx) ([]byte, error) {
	form, err := c.MultipartForm()
	if err != nil {
		return nil, err
	}
	var body bytes.Buffer
	err = fasthttp.WriteMultipartForm(&body, form, string(c.Request().Header.MultipartFormBoundary()))
	return body.Bytes(), err
}

// A fiberParser reads what Fiber does and net/http does not: a form such as "note=50% off", and a compressed body.
type fiberParser struct{ ctx fiber.Ctx }

func (fiberParser) ParseValues(text string) url.Values {
	var args fasthttp.Args
	args.Parse(text)
	values := url.Values{}
	for name, value := range args.All() {
		values.Add(string(name), string(value))
	}
	return values
}

func (p fiberParser) DecodeBody(limit int64) ([]byte, error) {
	return p.ctx.Request().BodyUncompressedWithLimit(int(limit))
}
