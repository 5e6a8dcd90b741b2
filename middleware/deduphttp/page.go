package deduphttp

import (
	"cmp"
	"fmt"
	"html"
	"net/http"
	"strconv"
	"strings"
)

// page has no words of its own, since a [Message] may be in any language. It needs no other file,
// and still reads well if the site's Content-Security-Policy blocks its style.
const page = `<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>%[1]s</title>
<p dir="auto" style="max-width: 34em; margin: 20vh auto 0; padding: 0 1em; font: 1.25em/1.5 system-ui, sans-serif; text-align: center; overflow-wrap: anywhere">%[1]s</p>
`

func (p *Problem) writePage(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(p.Status)
	_, _ = fmt.Fprintf(w, page, html.EscapeString(cmp.Or(p.Detail, p.Title))) // fails only if the client has gone
}

// prefersHTML reports whether a request ranks HTML above JSON. One that takes both alike, as with */*, is from a program.
func prefersHTML(header http.Header) bool {
	accepted := elementsOf(header, "Accept")
	asJSON := max(qualityOf(accepted, "application", "problem+json"), qualityOf(accepted, "application", "json"))
	return qualityOf(accepted, "text", "html") > asJSON
}

// qualityOf returns the weight that the most specific of the accepted ranges gives to a media type, or 0 if none covers it.
func qualityOf(accepted []string, kind, subtype string) float64 {
	for _, wanted := range []string{kind + "/" + subtype, kind + "/*", "*/*"} {
		for _, element := range accepted {
			mediaRange, parameters, _ := strings.Cut(element, ";")
			if mediaRange == wanted {
				return weightIn(parameters)
			}
		}
	}
	return 0
}

// weightIn returns the parameter q. One that is missing counts as 1, and one that is malformed as 0.
func weightIn(parameters string) float64 {
	for parameter := range strings.SplitSeq(parameters, ";") {
		if text, isWeight := strings.CutPrefix(parameter, "q="); isWeight {
			weight, _ := strconv.ParseFloat(text, 64)
			return weight
		}
	}
	return 1
}
