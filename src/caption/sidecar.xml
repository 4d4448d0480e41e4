<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="pti">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/">
   <dc:description><rdf:Alt><rdf:li xml:lang="x-default">{{ description }}</rdf:li></rdf:Alt></dc:description>
   <dc:subject><rdf:Bag>{% for keyword in keywords %}<rdf:li>{{ keyword }}</rdf:li>{% endfor %}</rdf:Bag></dc:subject>
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
