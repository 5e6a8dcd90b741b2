package examples_test

import (
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

var pageScreenshot = flag.String("page-screenshot", "", "write a picture of the page for an expired form to this PNG file")

// refusalPages posts a used and an expired form to a site that has no OnRefusal.
func (v *visit) refusalPages() {
	const used = `请勿重复提交 <img src=x onerror="document.title='ran'"> & 100%`
	guard := deduptest.New(v.T).Guard
	mux := http.NewServeMux()
	for name, ttl := range map[string]time.Duration{"fresh": time.Hour, "stale": time.Millisecond} {
		form := deduphttp.NewForm(guard, deduphttp.Everyone, name, deduphttp.TokenTTL(ttl), deduphttp.Message(used))
		mux.HandleFunc("GET /"+name, func(w http.ResponseWriter, r *http.Request) {
			input, err := form.HiddenInput(w, r)
			if err != nil {
				v.Error(err)
			}
			time.Sleep(2 * time.Millisecond) // which outlasts the stale token
			fmt.Fprintf(w, `<!doctype html><form method="post" action="/%s/order">%s<button style="padding: 2em">Order</button></form>`, name, input)
		})
		mux.Handle("POST /"+name+"/order", form.Protect(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, "<!doctype html>Thank you")
		})))
	}
	server := httptest.NewServer(mux)
	v.Cleanup(server.Close)

	v.do(chromedp.Navigate(server.URL + "/fresh"))
	v.clicker("button")(1)
	v.until("document.body.innerText", "Thank you$")
	v.do(chromedp.Reload())
	v.until("document.body.innerText", used+"$")
	v.until("document.title + document.images.length", used+"0$")

	v.do(chromedp.Navigate(server.URL + "/stale"))
	v.clicker("button")(1)
	v.until("document.body.innerText", "The form has expired")
	v.capture(*pageScreenshot)
}
