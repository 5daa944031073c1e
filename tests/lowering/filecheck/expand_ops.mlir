// CHECK: linalg.generic {{.*}}"reduction"{{.*}} ins({{.*}} : tensor<3x2xi32>, tensor<5x8xf32>
// CHECK: arith.shrsi
// CHECK-LABEL: @unpacked_in_the_loop
// CHECK-NOT: [3,8],f32
// CHECK: call @packed_product
// CHECK: torch.aten.mul.Tensor
!x = !torch.vtensor<[5,8],f32>
!codes = !torch.vtensor<[3,2],si32>
!scales = !torch.vtensor<[3],f32>
!w = !torch.vtensor<[3,8],f32>
!y = !torch.vtensor<[5,3],f32>
func.func @unpacked_in_the_loop(%x: !x, %codes: !codes, %scales: !scales) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.dequantize"(%codes, %scales, %none, %none) {element = "int8", group = 0} : (!codes, !scales, !torch.none, !torch.none) -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @attention_in_f16
// CHECK: torch.aten.bmm {{.*}} -> !torch.vtensor<[2,8,8],f32>
// CHECK: torch.aten.le.Tensor
// CHECK: torch.aten.exp {{.*}} -> !torch.vtensor<[1,2,8,8],f32>
// CHECK: torch.aten.bmm {{.*}} -> !torch.vtensor<[2,8,4],f32>
// CHECK-NOT: anychip.attention
!t = !torch.vtensor<[1,2,8,4],f16>
func.func @attention_in_f16(%q: !t) -> !t {
  %none = torch.constant.none
  %r = torch.operator "anychip.attention"(%q, %q, %q, %none) {causal = true, scale = 0.5, empty_rows = "zero"} : (!t, !t, !t, !torch.none) -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: @greatest
// CHECK: torch.aten.slice.Tensor
// CHECK: torch.aten.ne.Tensor
// CHECK-NOT: max_pool2d
!x = !torch.vtensor<[1,2,4,4],f32>
!y = !torch.vtensor<[1,2,2,2],f32>
func.func @greatest(%x: !x) -> !y {
  %no = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %1 : (!torch.int) -> !torch.list<int>
  %twos = torch.prim.ListConstruct %2 : (!torch.int) -> !torch.list<int>
  %y = torch.aten.max_pool2d %x, %twos, %twos, %zeros, %ones, %no : !x, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @stored
// CHECK: torch.aten.index_put
// CHECK-NOT: store_pages
!k = !torch.vtensor<[1,2,3,8],f32>
!cache = !torch.vtensor<[4,2,2,16,8],f32>
!three = !torch.vtensor<[3],si32>
func.func @stored(%k: !k, %cache: !cache, %numbers: !three) -> !cache {
  %0 = torch.operator "torch.anychip.store_pages"(%k, %k, %cache, %numbers, %numbers, %numbers) : (!k, !k, !cache, !three, !three, !three) -> !cache
  return %0 : !cache
}

// -----
// CHECK-LABEL: @without_a_kernel
// CHECK-NEXT: return %arg0
!x = !torch.vtensor<[4],f32>
func.func @without_a_kernel(%fallback: !x, %x: !x) -> !x {
  %call = torch.constant.str "[\22mine::op\22, [\22x\22], {}]"
  %tensors = torch.prim.ListConstruct %x : (!x) -> !torch.list<vtensor>
  %r = torch.operator "anychip.custom"(%fallback, %tensors, %call) : (!x, !torch.list<vtensor>, !torch.str) -> !x
  return %r : !x
}

// -----
// CHECK-LABEL: @a_weight_is_no_fused_op
// CHECK: anychip.weight
!t = !torch.vtensor<[2],f32>
func.func @a_weight_is_no_fused_op() -> !t {
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !t
  return %w : !t
}
