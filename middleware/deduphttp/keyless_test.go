package deduphttp_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/dedup/dedup/middleware/deduphttp"
)

func TestARequestWithoutAKeyPassesUntouched(t *testing.T) {
	inHeader := deduphttp.KeyFrom(func(r *http.Request) string { return r.Header.Get("Request-Id") })
	for _, opts := range [][]deduphttp.IdempotencyOption{nil, {inHeader}} {
		withKeys(t, func(s *site) {
			sent, client := post("/pay", "more than the limit", "User", ""), httptest.NewRecorder()
			body := sent.Body
			s.work = func(w http.ResponseWriter, r *http.Request) {
				if w != client || r != sent || r.Body != body {
					s.Error("the handler has got another writer, request or body")
				}
				_, _ = io.Copy(w, r.Body)
			}
			s.ServeHTTP(client, sent)
			if got := describe(client.Result()); got != "200 more than the limit" {
				s.Errorf("got %q", got)
			}
			s.want(keyed("k", "Request-Id", "k", "User", ""), "401 unknown-caller")
			s.want(keyed("k", "Request-Id", "k"), "413 body-too-large")
			s.want(keyed(`"k`, "Request-Id", `"k`, "User", ""), "401 unknown-caller")
		}, append(opts, deduphttp.OptionalKey(), deduphttp.MaxBody(4))...)
	}
}

func TestAnOptionalKeyIsLookedForAsFarAsMaxBody(t *testing.T) {
	firstWord := deduphttp.KeyFrom(func(r *http.Request) (key string) {
		_, _ = fmt.Fscan(r.Body, &key)
		return strings.Trim(key, "-")
	})
	withKeys(t, func(s *site) {
		s.work = func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }
		s.want(post("/pay", "- and more than the limit", "User", ""), "200 - and more than the limit$")
		s.want(post("/pay", "k tea"), "200 k tea$")
		s.want(post("/pay", "k tea"), "200 replayed k tea$")

		// In these the key may stand where it could not be read.
		s.want(post("/pay", "----------------k"), "413 body-too-large")
		broken, taken := post("/pay", "--k"), post("/pay", "")
		broken.Body = io.NopCloser(io.MultiReader(strings.NewReader("--"), iotest.ErrReader(io.ErrUnexpectedEOF)))
		s.want(broken, "400 unreadable-body")
		taken.ContentLength = 5
		s.want(taken, "500 internal")
	}, firstWord, deduphttp.OptionalKey(), deduphttp.MaxBody(8))
}

func TestLookingForAKeyLeavesNoFieldsAndNoFiles(t *testing.T) {
	uploads := t.TempDir()
	t.Setenv("TMPDIR", uploads)
	inForm := deduphttp.KeyFrom(func(r *http.Request) string {
		_ = r.ParseMultipartForm(0) // puts each file on the disk
		return r.FormValue("key")
	})
	const body = "--b\r\nContent-Disposition: form-data; name=item\r\n\r\ntea\r\n" +
		"--b\r\nContent-Disposition: form-data; name=list; filename=a.csv\r\n\r\n1,2\r\n--b--\r\n"
	withKeys(t, func(s *site) {
		s.work = func(w http.ResponseWriter, r *http.Request) {
			must(s, r.ParseMultipartForm(1<<10))
			fmt.Fprint(w, r.Form)
		}
		r := post("/pay", body, "Content-Type", "multipart/form-data; boundary=b")
		must(s, r.ParseForm()) // as outer middleware may, which leaves the body of an upload unread
		s.want(r, "200 map[item:[tea]]$")
	}, inForm, deduphttp.OptionalKey())
	if left, err := os.ReadDir(uploads); len(left) > 0 || err != nil {
		t.Errorf("the files %v are left, %v", left, err)
	}
}

func TestAClosedBodyIsNotTakenForOneWithoutAKey(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Idempotency(s.g, user, deduphttp.OptionalKey(), deduphttp.KeyFrom(formField("id")))
		r := post("/pay", "id=7")
		r.ContentLength = -1
		r.Body = io.NopCloser(iotest.ErrReader(http.ErrBodyReadAfterClose))
		s.want(r, "400 ")
		s.wantRuns(0)
	})
}

// Only io.EOF itself ends a body. A reader that wraps it, as a decoder in outer middleware may, has broken off.
func TestABodyThatBreaksOffWithAWrappedEOFIsRefused(t *testing.T) {
	for _, opts := range [][]deduphttp.IdempotencyOption{nil, {deduphttp.OptionalKey(), deduphttp.KeyFrom(formField("id"))}} {
		onSite(t, func(s *site) {
			s.protect = deduphttp.Idempotency(s.g, user, opts...)
			r := keyed("k")
			r.ContentLength = -1
			r.Body = io.NopCloser(io.MultiReader(strings.NewReader("id=7&item=t"), iotest.ErrReader(fmt.Errorf("decoding: %w", io.EOF))))
			s.want(r, "400 unreadable-body")
		})
	}
}
