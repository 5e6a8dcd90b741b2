package deduphttp_test

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/dedup/dedup/middleware/deduphttp"
)

const acceptOfBrowsers = "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8,application/signed-exchange;v=b3;q=0.7"

func TestARefusalIsAPageOnlyIfTheRequestPrefersHTML(t *testing.T) {
	for accept, wantsPage := range map[string]bool{
		acceptOfBrowsers:            true,
		"TEXT/HTML ; charset=utf-8": true,
		"text/*":                    true,
		"application/json;q=0.5, text/html; Q=0.6": true,
		"*/*;q=0.1\ntext/html":                     true, // on two lines
		"":                                         false,
		"*/*":                                      false,
		"application/json, text/plain, */*":        false,
		"text/html, */*":                           false,
		"text/html, application/json":              false,
		"text/html;q=0.9, application/problem+json":  false,
		"text/html;q=0.9, application/*":             false,
		"text/*, text/html;q=0":                      false,
		"text/html;q=much":                           false,
		"text/html;level=1;q=0.1, application/json;": false,
	} {
		onSite(t, func(s *site) {
			modes["idempotency"](s)
			r := post("/pay", "no key")
			r.Header["Accept"] = strings.Split(accept, "\n")
			resp := s.want(r, "400 ")
			if isPage := resp.Header.Get("Content-Type") == "text/html; charset=utf-8"; isPage != wantsPage {
				s.Errorf("Accept: %s got %s", accept, resp.Header.Get("Content-Type"))
			}
			s.wantHeader(resp, "Dedup-Refusal", "urn:dedup:missing-key")
			s.wantHeader(resp, "Vary", "Accept")
		})
	}
}

func TestThePageHasTheMessageAsText(t *testing.T) {
	onSite(t, func(s *site) {
		purchase := modes["form"](s, deduphttp.Message(`请勿重复提交 </title><script>alert("100%s")</script>`))
		s.send(purchase())
		again := purchase()
		again.Header.Set("Accept", acceptOfBrowsers)
		resp := s.send(again)
		page, err := io.ReadAll(resp.Body)
		must(s, err)
		const want = `>请勿重复提交 &lt;/title&gt;&lt;script&gt;alert(&#34;100%s&#34;)&lt;/script&gt;</p>`
		if resp.StatusCode != http.StatusConflict || !strings.Contains(string(page), want) || strings.Contains(string(page), "<script") {
			s.Errorf("got %d %s", resp.StatusCode, page)
		}
	})
}
