package deduphttp_test

import (
	"bytes"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"path"
	"strings"
	"testing"

	"github.com/dedup/dedup/middleware/deduphttp"
)

func jsonBody(body string) *http.Request { return post("/pay", body, "Content-Type", typeJSON) }

// upload takes fields as "name=value", and files as "@name=content" or "@folder/name=content".
func upload(boundary string, fields ...string) *http.Request {
	var body bytes.Buffer
	w := multipart.NewWriter(&body)
	_ = w.SetBoundary(boundary)
	for _, field := range fields {
		name, value, _ := strings.Cut(field, "=")
		if name, isFile := strings.CutPrefix(name, "@"); isFile {
			part, _ := w.CreateFormFile(path.Base(name), path.Join(path.Dir(name), "file.txt"))
			fmt.Fprint(part, value)
		} else {
			_ = w.WriteField(name, value)
		}
	}
	_ = w.Close()
	return post("/pay", body.String(), "Content-Type", w.FormDataContentType())
}

func mixed(boundary, text string) *http.Request {
	return post("/pay", fmt.Sprintf("--%s\r\n\r\n%s\r\n--%[1]s--", boundary, text), "Content-Type", "multipart/mixed; boundary="+boundary)
}

// parsed returns r as middleware that has looked at a field passes it on.
func parsed(r *http.Request) *http.Request {
	r.FormValue("csrf")
	return r
}

func stripped(prefix string, r *http.Request) *http.Request {
	http.StripPrefix(prefix, http.HandlerFunc(func(_ http.ResponseWriter, inner *http.Request) { r = inner })).ServeHTTP(nil, r)
	return r
}

// wantGroups checks that requests are the same within a group, and differ between groups.
func (s *site) wantGroups(groups ...[]*http.Request) {
	s.Helper()
	for i, group := range groups {
		for j, r := range group {
			if got := describe(s.send(r)); (j == 0 && !strings.HasPrefix(got, "200")) || (j > 0 && !strings.HasPrefix(got, "409")) {
				s.Errorf("request %d of group %d: %s", j, i, got)
			}
		}
	}
}

func same(requests ...*http.Request) []*http.Request { return requests }

func TestSameRequestSpelledDifferently(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Lock(s.g, user, "pay")
		s.wantGroups(
			same(
				jsonBody(`{"a":"é/","b":[12.5,{"c":null,"d":true}]}`),
				jsonBody("\ufeff{ \"b\" : [ 12.50 ,\r\n\t{\"d\":true, \"c\":null} ], \"\\u0061\": \"\\u00E9\\/\" }\n"),
				post("/pay", `{"a":"é/","b":[1.25E+1,{"c":null,"d":true}]}`, "Content-Type", `Application/JSON; charset="UTF-8"`),
				post("/pay", `{"a":"é/","b":[12.5,{"c":null,"d":true}]}`, "Content-Type", "text/plain;charset=UTF-8"),
				post("/pay", `{"a":"é/","b":[12.5,{"c":null,"d":true}]}`),
			),
			same(jsonBody(`{"id":1234567890123456788}`)), same(jsonBody(`{"id":1234567890123456789}`)), same(jsonBody(`{"id":"1234567890123456789"}`)),
			same(jsonBody(`[1,2]`)), same(jsonBody(`[2,1]`)), same(jsonBody(`[[1],2]`)), same(jsonBody(`[12]`)), same(jsonBody(`[-12]`)),
			same(jsonBody(`{"a":1,"a":2}`)), same(jsonBody(`{"a":2,"a":1}`)), same(jsonBody(`{"a":2}`)),
			same(post("/pay", `{"a":2}`, "Content-Type", "application/merge-patch+json"), post("/pay", `{"a": 2}`, "Content-Type", "application/merge-patch+json")),
			same(jsonBody(`"\ud800"`)), same(jsonBody(`"\ud801"`)), same(jsonBody(`"\uFFFD"`), jsonBody("\"\ufffd\"")),
			same(jsonBody("\"\\n\xd5\xc5\"")), same(jsonBody("\"\\n\xc0\xee\"")), // two names in GBK
			same(jsonBody(`1e99999999999`)), same(jsonBody(`1e99999999998`)),
			same(jsonBody(`{broken`), jsonBody(`{broken`)), same(jsonBody(`{broken too`)),

			same(
				post("/pay?x=1&y=2", "a=b+c&d=%C3%A9"),
				post("/pay?y=%32&x=1&", "d=é&a=b%20c", "Content-Type", typeForm+"; charset=utf-8"),
				parsed(post("/pay?y=2&x=1", "d=é&a=b+c")),
			),
			same(post("/pay?x=1", "a=b+c&d=%C3%A9&y=2")), same(parsed(post("/pay?x=1&y=2", "a=other"))),
			same(post("/pay", "a=1&a=2")), same(post("/pay", "a=2&a=1")), same(post("/pay", "a=1%26a%3D2")),
			same(post("/pay", "a=1&b=%zz")), same(post("/pay", "a=1&b=%yy")), same(post("/pay?a=1;b", "")), same(post("/pay?a=1;c", "")),
			same(post("/pay", ""), jsonBody("")),

			same(upload("x", "a=1", "b=2", "@f=cat"), upload("y", "@f=cat", "b=2", "a=1"), parsed(upload("z", "a=1", "b=2", "@f=cat"))),
			same(upload("x", "a=1", "b=2", "@f=car")), same(upload("x", "a=1", "b=2", "@g=cat")), same(upload("x", "a=1", "b=2"), post("/pay", "b=2&a=1")),
			same(upload("x", "@a/f=cat")), same(upload("x", "@b/f=cat")),
			same(mixed("x", "one"), mixed("y", "one")), same(mixed("x", "two")),

			same(post("/pay", "<a/>", "Content-Type", "text/xml"), post("/pay", "<a/>", "Content-Type", "text/xml; charset=utf-8")),
			same(post("/pay", "<b/>", "Content-Type", "text/xml")), same(post("/pay", "<a/>", "Content-Type", "text/xml; version=2")),

			same(post("/a/b", ""), post("/%61/b", ""), post("http://example.com/a/b", "")), same(post("/a%2Fb", ""), post("/a%2fb", "")), same(post("/a%252Fb", "")),
			same(stripped("/v1", post("/v1/x", ""))), same(stripped("/v2", post("/v2/x", ""))),
		)
	})
}

// parts returns a multipart form of these parts, each with its headers. "--b" is the
// boundary, and "\n" stands for a CRLF.
func parts(texts ...string) *http.Request {
	return framed("--b\n" + strings.Join(texts, "\n--b\n") + "\n--b--\n")
}

func framed(body string) *http.Request {
	return post("/pay", strings.ReplaceAll(body, "\n", "\r\n"), "Content-Type", "multipart/form-data; boundary=b")
}

// reframed gives a request from parts or framed another boundary.
func reframed(r *http.Request) *http.Request {
	body, _ := io.ReadAll(r.Body)
	return post("/pay", strings.ReplaceAll(string(body), "--b", "--other"), "Content-Type", "multipart/form-data; boundary=other")
}

// restored returns r as middleware that has parsed it and put its body back passes it on.
func restored(r *http.Request) *http.Request {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	parsed(r).Body = io.NopCloser(bytes.NewReader(body))
	return r
}

const (
	aField  = "Content-Disposition: form-data; name=a\n"
	aFile   = "Content-Disposition: form-data; name=f; filename=a.csv\n"
	unnamed = "Content-Disposition: form-data; filename=a.csv\n" // as curl -F =@a.csv sends it
)

func TestWhatAParsedFormLeavesOutCounts(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Lock(s.g, user, "pay")
		s.wantGroups(
			same(post("/pay", "")),
			same(parts(unnamed+"\n1"), reframed(parts(unnamed+"\n1"))), same(parts(unnamed+"\n2")),
			same(parts(unnamed+"\n1", unnamed+"\n2")), same(parts(unnamed+"\n2", unnamed+"\n1")),
			same(parts("Content-Disposition: form-data; filename=b.csv\n\n1")),
			same(parts("\n1")), same(parts("\n2")),
			same(parts("Content-Disposition: attachment; name=a\n\n1")), same(parts("Content-Disposition: attachment; name=b\n\n1")),
			same(parts("Content-Disposition: form-data; name=a b\n\n1")), same(parts("Content-Disposition: form-data; name=a c\n\n1")),
			same(parts(aField+"\n1", unnamed+"\n1"), parts(unnamed+"\n1", aField+"\n1"), restored(parts(aField+"\n1", unnamed+"\n1"))),
			same(restored(parts(aField+"\n1", unnamed+"\n2"))),

			// Browsers, .NET, OkHttp and Apache HttpClient add headers that say nothing.
			same(
				post("/pay", "a=1"), parts(aField+"\n1"), framed("\n--b\n"+aField+"\n1\n--b--\n\n"), framed("--b \n"+aField+"\n1\n--b--"),
				parts(aField+"Content-Type: text/plain; charset=utf-8\n\n1"), parts(aField+"Content-Length: 1\n\n1"),
				parts(aField+"Content-Type: text/plain; charset=ISO-8859-1\nContent-Transfer-Encoding: 8bit\n\n1"),
			),
			same(post("/pay", "a="), parts("Content-Disposition: form-data; name=a; filename=\"\"\nContent-Type: application/octet-stream\n\n")),
			same(
				parts(aFile+"\n1"), parts(aFile+"Content-Type: text/csv\n\n1"), parsed(parts(aFile+"Content-Type: text/csv\n\n1")),
				parts(aFile+"Content-Type: application/octet-stream\nContent-Transfer-Encoding: binary\n\n1"),
				parts(aFile+"Content-Type: application/json\n\n1"), parsed(parts(aFile+"content-type: application/json\n\n1")),
				parts(aFile+"Content-Type: text/csv; header=present\n\n1"),
			),
			same(parts(aFile+"Account: 1\nRate: 2\n\n1", aField+"\n1"), parts(aField+"\n1", "Rate: 2\n"+aFile+"account: 1\n\n1")),
			same(parts(aFile+"Account: 2\nRate: 2\n\n1", aField+"\n1")), same(parts(aFile+"\n1", aField+"Account: 1\nRate: 2\n\n1")),
			same(parts(aField+"Account: 1\n\n1", aField+"\n1")), same(parts(aField+"\n1", aField+"Account: 1\n\n1")),
			same(parts(aField+"Content-Transfer-Encoding: base64\n\n1")), same(parts(aField+"Content-Length: 2\n\n1")),
			same(parts("Content-Disposition: form-data; name=a; v=2\n\n1")), same(parts(aField+"Content-Disposition: form-data; name=b\n\n1")),
			same(parts(aField+"Content-Type: text/plain; charset=iso-8859-1\n\n\xa4"), parts(aField+"Content-Type: text/html; charset=ISO-8859-1\n\n\xa4")),
			same(parts(aField+"Content-Type: text/plain; charset=iso-8859-15\n\n\xa4")),

			same(framed("one\n--b\n"+aField+"\n1\n--b--"), reframed(framed("one\n--b\n"+aField+"\n1\n--b--"))), same(framed("two\n--b\n"+aField+"\n1\n--b--")),
			same(framed("--b\n"+aField+"\n1\n--b--\none")), same(framed("--b\n"+aField+"\n1\n--b--\ntwo")),
			same(framed("--b\n"+aField+"\n1\n--b\nCut: one\n")), same(framed("--b\n"+aField+"\n1\n--b\nCut: two\n")),
			same(framed("--b\n"+aField+"\n1\n--b--\n--b\n")), same(framed("--b\n"+aField+"\n1\n--b--\n--b\n--b\n")),
			same(mixed("x", "a--x")), same(mixed("y", "a--y")),
		)
	})
}

func TestContentTypeThatChangesTheMeaningCounts(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Lock(s.g, user, "pay")
		typed := func(body, contentType string) *http.Request { return post("/pay", body, "Content-Type", contentType) }
		s.wantGroups(
			same(typed("5 \xa4", "text/csv; charset=iso-8859-1"), typed("5 \xa4", "text/csv;charset=ISO-8859-1")), same(typed("5 \xa4", "text/csv; charset=iso-8859-15")),
			same(typed("a=%A4", typeForm+"; charset=iso-8859-1")), same(typed("a=%A4", typeForm+"; charset=iso-8859-15")),
			same(typed("ab", "text/csv"), typed("ab", "text/csv; charset=gbk")), same(typed("ab", "text/csv; charset=utf-16le")), same(typed("ab", "text/csv; charset=utf-16be")),
			same(typed("a=%40", typeForm), typed("a=@", typeForm+"; charset=ISO-8859-1"), typed("a=@", typeForm+";")), same(typed("a=@", typeForm+"; version=2")),
			same(typed("\"\xa4\"", typeJSON+"; charset=iso-8859-1")), same(typed("\"\xa4\"", typeJSON+"; charset=iso-8859-15")),
			same(typed("ab", "text/csv; v=1; x")), same(typed("ab", "text/csv; v=2; x")), same(typed("ab", "one type")), same(typed("ab", "other type")),
		)
	})
}

func TestFormWithAnUnnamedPartKeepsItsFields(t *testing.T) {
	withKeys(t, func(s *site) {
		send := func(content, want string) {
			r := parts(unnamed + "\n" + content)
			r.Header.Set("Idempotency-Key", "k")
			s.want(r, want)
		}
		send("1", "200 run 1")
		send("1", "200 replayed run 1")
		send("2", "422 mismatch")

		s.protect = deduphttp.Lock(s.g, user, "pay", deduphttp.Fields("a"))
		s.wantGroups(same(parts(aField+"\n1", unnamed+"\n1"), parts(aField+"\n1", unnamed+"\n2")))

		form := deduphttp.NewForm(s.g, user, "pay")
		s.protect = form.Protect
		s.want(parts(unnamed+"\n1", "Content-Disposition: form-data; name=dedup_token\n\n"+s.token(form)), "200")
	})
}

func TestFieldInBothQueryAndJSON(t *testing.T) {
	for _, c := range []struct {
		query, value string
		agree        bool
	}{
		{"id=7", `7`, true}, {"id=7", `"7"`, true}, {"id=-12.50", `-12.5`, true}, {"id=true", `true`, true}, {"id=false", `false`, true},
		{"id=7", `[7]`, true}, {"id=7&id=a", `[7, "a"]`, true},
		{"id=8", `7`, false}, {"id=7.0", `"7"`, false}, {"id=07", `7`, false}, {"id=+7", `7`, false}, {"id=%227%22", `"7"`, false}, {"id=", `0`, false},
		{"id=1234567890123456788", `1234567890123456789`, false}, {"id=1", `true`, false}, {"id=7&id=8", `7`, false},
		{"id=8&id=7", `[7,8]`, false}, {"id=7", `[7,8]`, false}, {"id=7", `[]`, false}, {"id={}", `{}`, false}, {"id=null", `[null]`, false},
	} {
		onSite(t, func(s *site) {
			s.protect = deduphttp.Lock(s.g, user, "pay", deduphttp.Fields("id"))
			body := `{"id":` + c.value + "}"
			first, alone := "400 ambiguous-field", "200"
			if c.agree {
				first, alone = "200", "409"
			}
			if got := describe(s.send(post("/pay?"+c.query, body, "Content-Type", typeJSON))); !strings.HasPrefix(got, first) {
				s.Errorf("?%s with %s: got %q, want %q", c.query, body, got, first)
			}
			s.want(jsonBody(body), alone)
		})
	}
}

func TestFields(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Lock(s.g, user, "sms", deduphttp.Fields("phone", "order.id"))
		s.wantGroups(
			same(
				jsonBody(`{"phone":"1","order":{"id":"7","note":"a"},"sent":1}`),
				jsonBody(`{"sent":2, "order.id":"7", "phone":"\u0031"}`),
				post("/pay?phone=1", `{"order":{"id":"7"}}`, "Content-Type", typeJSON),
				post("/pay?order.id=7&phone=1&sent=3", ""),
				post("/pay?phone=1", "phone=1&order.id=7&sent=4"),
				upload("x", "order.id=7", "phone=1", "@photo=cat"),
			),
			same(post("/pay", "phone=7&order.id=1")), same(post("/pay", "phone=&order.id=7")),
			same(jsonBody(`{"phone":"1","order":{"id":1234567890123456788}}`)), same(jsonBody(`{"phone":"1","order":{"id":1234567890123456789}}`)),
			same(upload("x", "order.id=7", "@phone=a"), upload("y", "order.id=7", "@phone=a")), same(upload("x", "order.id=7", "@phone=b")),
		)
		s.want(post("/pay", "order.id=7"), `400 missing-field: The field "phone" is missing.`)
		s.want(jsonBody(`{"phone":null,"order":{"id":7}}`), `400 missing-field: The field "phone" is missing.`)
		s.want(jsonBody(`{"phone":"1","order":[7]}`), `400 missing-field: The field "order.id" is missing.`)
		s.want(post("/pay?phone=2", "phone=1&order.id=7"), `400 ambiguous-field: The field "phone" differs`)
		s.want(jsonBody(`{"phone":"1","order":{"id":"7","ID":"8"}}`), `400 ambiguous-field: The field "id" is there twice`)
		s.want(jsonBody(`{"phone":"1",}`), `400 missing-field: The field "order.id" is missing: the body is not valid JSON.`)
	})
}

func TestBodyThatOuterMiddlewareTookIsAnError(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Lock(s.g, user, "pay", s.logger)
		for _, taken := range []int64{7, 8} {
			r := parsed(jsonBody("{\"a\":1}\n"))
			_, _ = io.CopyN(io.Discard, r.Body, taken)
			if s.want(r, "500 internal"); !strings.Contains(s.log.String(), "has read the body") {
				s.Errorf("the log has %q", &s.log)
			}
		}
	})
}

// Parsing what is left of a body that was taken gives an empty form, which would make all such requests the same.
func TestABodyThatWasTakenBeforeItsFormWasParsedIsRefused(t *testing.T) {
	onSite(t, func(s *site) {
		for _, protect := range []func(http.Handler) http.Handler{deduphttp.Idempotency(s.g, user, s.logger), deduphttp.Lock(s.g, user, "pay", s.logger)} {
			s.protect = protect
			for _, body := range []string{"cents=100", "cents=99900"} {
				taken := post("/pay", body, "Idempotency-Key", "k")
				_, _ = io.Copy(io.Discard, taken.Body)
				s.want(parsed(taken), "500 internal")
			}
			s.want(parsed(post("/pay", "", "Idempotency-Key", "k")), "200 run")
		}
	})
}
